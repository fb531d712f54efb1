"""The tiles under triton-ascend."""

import torch

from ssm_megatron.ops.backends.triton.npu import block
from ssm_megatron.ops.backends.triton.tuning import Table


def is_sliding_conv(taps: int) -> bool:
    """triton-ascend cannot compile its tuples of tiles."""
    return False


def conv_candidates(taps: int, interpreted: bool) -> Table:
    """The filter's gradient is summed in memory, so that any width fits."""
    return {"forward": [{"TILE": 16, "BLOCK_C": 64}], "backward": [{"TILE": 16, "BLOCK_C": 64, "BLOCK_W": None}]}


def wide_conv_candidates(channels_per_filter: int, dtype: torch.dtype) -> Table:
    only = {"TILE": 32, "RUNS": 1, "BLOCK_C": min(32, block(channels_per_filter)), "STAGES": 1}
    return {"outputs": [only], "products": [only]}


def step_tiles(capacity: int, interpreted: bool) -> dict[str, int]:
    return {"TILE": 16, "BLOCK_C": 64, "num_warps": 1}
