"""Going on from a stored position with a stream that is not the one that it was saved with."""
