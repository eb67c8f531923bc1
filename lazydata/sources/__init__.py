"""Files to rows: resolving, remote reads and one module per format."""
