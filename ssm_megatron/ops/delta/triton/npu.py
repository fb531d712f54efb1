"""The tiles under triton-ascend."""

import torch

from ssm_megatron.ops.backends.triton.npu import block
from ssm_megatron.ops.delta.triton.tiles import DeltaTiles

MAX_STATE_SIZE = 128


def delta_tiles(key_size: int, dtype: torch.dtype) -> DeltaTiles:
    return DeltaTiles(16, block(key_size), 16, 16, dtype)


def step_tiles(key_size: int, value_size: int) -> dict[str, int]:
    return {"BLOCK_K": block(key_size), "BLOCK_V": 16}
