"""The folder that a training run leaves."""
