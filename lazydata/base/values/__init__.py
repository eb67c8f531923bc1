"""The values in columns, for both the sources and the order: their sizes, JSON, and conditions on them."""
