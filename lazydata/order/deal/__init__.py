"""Which rows of a source a lane reads in an epoch, and in what order."""
