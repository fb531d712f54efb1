"""Mamba-2's scan, and the decode step that Mamba-1 shares."""
