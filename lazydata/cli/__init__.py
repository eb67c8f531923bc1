"""The `lazydata` command."""
