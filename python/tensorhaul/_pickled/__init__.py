"""The values of a pickle, as Python's objects."""
