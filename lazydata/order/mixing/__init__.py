"""Which branch of a mix gives each item."""
