"""Drop-in names of the loaders that lazydata replaces."""
