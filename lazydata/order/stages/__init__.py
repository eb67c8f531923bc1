"""The steps of a plan, a file for each."""
