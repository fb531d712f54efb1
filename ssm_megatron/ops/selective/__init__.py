"""Mamba-1's scan."""
