"""Mamba-3's scan and its decode step."""
