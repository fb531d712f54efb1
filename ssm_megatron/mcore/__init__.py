"""Our mixers inside megatron-core: layer specs, model building and sharded checkpoints."""

from ssm_megatron.mcore.model import build_model
from ssm_megatron.mcore.specs import stack_spec

__all__ = ["build_model", "stack_spec"]
