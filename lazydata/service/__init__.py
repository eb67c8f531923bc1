"""One stream for many machines: an Arrow Flight server that leases lanes, and the loader that it feeds."""
