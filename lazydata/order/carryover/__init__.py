"""Reading on through the epochs that had begun when a run was changed."""
