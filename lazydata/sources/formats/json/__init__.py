"""JSON Lines, JSON arrays and nested SQuAD."""
