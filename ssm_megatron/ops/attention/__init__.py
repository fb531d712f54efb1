"""Causal attention over pieces of any lengths."""
