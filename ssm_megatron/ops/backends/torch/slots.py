"""How the decode steps read and write the slots of a cache, with no read on the host."""

import torch
from torch import Tensor


def read_slots(cache: Tensor, slots: Tensor | None) -> Tensor:
    return cache if slots is None else cache[slots.clamp(min=0)]


def write_slots(cache: Tensor, slots: Tensor | None, old: Tensor, new: Tensor) -> None:
    if slots is None:
        cache.copy_(new)
        return
    # Dropping the padding rows would need the host. Each repeats a real row's write instead, so that their order
    # does not matter. With no real row, they all write back what they read.
    real = slots >= 0
    sources = torch.where(real, torch.arange(len(slots), device=slots.device), real.int().argmax())
    cache[slots.clamp(min=0)[sources]] = torch.where(real.any(), new.to(cache.dtype)[sources], old)


def zero_padding(y: Tensor, slots: Tensor | None) -> Tensor:
    return y if slots is None else y.masked_fill((slots < 0)[:, None, None], 0)
