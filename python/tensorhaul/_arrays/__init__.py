"""Hands torch's and NumPy's arrays to the core, and fills them."""
