"""The tiles under triton-ascend."""

import torch

from ssm_megatron.ops.backends.triton.npu import block
from ssm_megatron.ops.delta.triton.tiles import DeltaTiles

MAX_STATE_SIZE = 128


def delta_tiles(key_size: int, dtype: torch.dtype, tensor_memory: bool = False) -> DeltaTiles:
    """Products are float32. Remainders would take as much memory, and send each operand to the vector unit and back."""
    return DeltaTiles(16, block(key_size), 16, 16, torch.float32)


def step_tiles(key_size: int, value_size: int) -> dict[str, int]:
    return {"BLOCK_K": block(key_size), "BLOCK_V": 16}
