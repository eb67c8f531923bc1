"""The order of items: lanes, dealing, mixing, shuffling, cursors and states."""
