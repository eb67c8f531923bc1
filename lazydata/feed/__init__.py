"""Instances to tensors in a training loop. The first layer that imports torch."""
