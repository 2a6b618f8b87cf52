"""Frozen data, and the stored format."""
