"""The tiles under triton-ascend."""

import torch

from ssm_megatron.ops.backends.triton.npu import block
from ssm_megatron.ops.ssd.triton.tiles import SsdTiles

MAX_STATE_SIZE = 128


def ssd_tiles(state_size: int, dtype: torch.dtype) -> SsdTiles:
    state = block(state_size)
    tokens, head = (32, 32) if state <= 32 else (16, 32 if state == 64 else 16)
    return SsdTiles(32, tokens, head, state, min(64, state), dtype)
