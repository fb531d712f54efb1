"""What the operators' tile sizes have in common."""

from typing import Any

import torch
import triton.language as tl

from ssm_megatron import platforms
from ssm_megatron.ops.backends.triton.platform import INTERPRETED, per_compiler, product_precision
from ssm_megatron.parallel.segments import Segments

_DOT_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_ENOUGH_PROGRAMS = 512  # about four for each multiprocessor of an H100


def is_interpreted(tensor: torch.Tensor) -> bool:
    """The interpreter has tiles of its own. A meta tensor always gets a GPU's, since `plan` measures those."""
    return INTERPRETED and platforms.of(tensor.device).has_values


def product_type(dtype: torch.dtype) -> dict[str, Any]:
    return {"DTYPE": _DOT_TYPES[dtype], "PRECISION": product_precision(dtype)}


def power_of_2(size: int) -> int:
    """`triton.next_power_of_2`, which takes microseconds."""
    return 1 << (size - 1).bit_length()


def cdiv(count: int, size: int) -> int:
    """`triton.cdiv`, which takes microseconds."""
    return -(-count // size)


def chunk_size(segments: Segments, programs_per_chunk: int, shortest: int, longest: int) -> int:
    """The tokens that one program walks: as many as still leave enough programs to fill a GPU."""
    size = longest
    while size > shortest and segments.tokens * programs_per_chunk < _ENOUGH_PROGRAMS * size:
        size //= 2
    return size


@per_compiler
def state_tiles(state_size: int, channels: int, parts: int, interpreted: bool) -> dict[str, int]:
    """For a decode step. No two warps may hold one element of the state, or one could read the other's result."""
    state = power_of_2(state_size)
    block = min(power_of_2(channels), max(1, (8192 if interpreted else 1024 // parts) // state))
    return {"BLOCK_C": block, "BLOCK_N": state, "num_warps": min(4, max(1, block * state // 256))}
