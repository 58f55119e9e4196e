"""Packed buffers and activation files."""
