"""Causal attention. Each module of kernels has an `attend`, for pieces, and each but npu.py a `step`, for decoding."""
