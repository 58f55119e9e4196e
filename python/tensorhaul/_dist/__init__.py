"""Placements, and ranks that work together."""
