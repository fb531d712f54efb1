"""Cuts a pass over long tensors into blocks, so that its temporaries stay small."""

import torch

# Elements of a block's tensors. A CPU wants them in its cache, and pays a page fault for every page of a large new
# one. An accelerator wants few launches.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**18, 2**26
_SIZED_FOR_A_CACHE = {"cpu"}


def sized_for_a_cache(device: torch.device) -> bool:
    """Whether blocks and chunks are small, as suits a CPU."""
    return device.type in _SIZED_FOR_A_CACHE


def blocks(count: int, elements_each: int, device: torch.device) -> list[slice]:
    step = max(1, (_CPU_BLOCK if sized_for_a_cache(device) else _ACCELERATOR_BLOCK) // max(1, elements_each))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
