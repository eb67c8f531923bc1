"""Tokens to training instances."""
