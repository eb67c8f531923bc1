"""The side of the service that runs in a training process."""
