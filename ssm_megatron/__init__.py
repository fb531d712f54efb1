"""Tensor- and context-parallel state-space models for megatron-core."""
