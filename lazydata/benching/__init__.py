"""Whether a stream will keep a training loop fed, and what limits it."""
