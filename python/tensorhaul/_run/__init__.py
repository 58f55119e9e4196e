"""Saving and restoring the state of a training run."""
