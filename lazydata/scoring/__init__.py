"""From the outputs of a model to published metrics."""
