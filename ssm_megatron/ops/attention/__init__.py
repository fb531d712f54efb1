"""Causal attention. A module that a platform names has `attend`, for pieces, and `step`, for decoding."""
