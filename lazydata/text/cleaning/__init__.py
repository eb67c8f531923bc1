"""Judging and repairing raw text: the rules of Gopher, C4 and FineWeb, normal forms, and overlap with test sets."""
