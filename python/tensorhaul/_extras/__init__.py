"""Packed buffers, activation files and recorded calls."""
