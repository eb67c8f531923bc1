"""Where the order meets tasks and sources, and where a stored plan meets a new one."""
