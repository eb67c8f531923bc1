"""The encoder's fast path: cut text into words, look them up in a table, and spell out new ones in kernels."""
