"""The bytes of a file: HTTP, stores, the disk cache and read-ahead."""
