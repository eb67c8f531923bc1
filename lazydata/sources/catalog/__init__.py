"""Which files a source has: listings, splits and the Hub."""
