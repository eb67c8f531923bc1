"""The steps that clean rows of text: `.normalize`, `.clean` and `.exclude`."""
