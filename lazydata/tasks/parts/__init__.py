"""What the built-in tasks are made of."""
