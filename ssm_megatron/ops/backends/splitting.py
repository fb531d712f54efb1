"""A split along the channels whose backward need not concatenate.

The parts' gradients share one buffer, laid out as the whole is. `split` returns a `Destination` with each part, and
the caller hands both to an operator, whose backward may then write straight into the buffer:

    (x, z), (dx, dz) = split(projected, [channels, channels])
    ops.selective_scan(x, ..., z=z, gradient_out={"x": dx, "z": dz})

Gradients that arrive in any other way are copied in, so using a destination is never required.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ssm_megatron.capture import is_traced
from ssm_megatron.ops.backends.derivatives import FirstOrder

# From a view of the part to an unwritten tensor for its gradient, or None if the part cannot serve it.
Destination = Callable[[Tensor], Tensor | None]
Destinations = Mapping[str, Destination | None]  # by the name of an operator's argument
Parts = tuple[Sequence[Tensor], Sequence[Destination | None]]


def split(whole: Tensor, sizes: Sequence[int]) -> Parts:
    """`whole.split(sizes, -1)`, and the destination of each part's gradient."""
    is_wanted = torch.is_grad_enabled() and whole.requires_grad and not is_traced()
    if not (is_wanted and whole.stride(-1) == 1 and _extent(whole) == [(1, whole.numel())]):
        return whole.split(list(sizes), -1), [None] * len(sizes)
    gradient = _Gradient(whole)
    parts = _Split.apply(whole, list(sizes), gradient)
    return parts, [functools.partial(gradient.claim, part.storage_offset(), _extent(part)) for part in parts]


class _Gradient:
    """That of one whole. Its buffer exists from the first claim until the split's backward hands it on."""

    def __init__(self, whole: Tensor) -> None:
        self.shape, self.strides, self.dtype = whole.shape, whole.stride(), whole.dtype
        self.offset = whole.storage_offset()
        self.buffer: Tensor | None = None
        self.claimed: set[int] = set()

    def claim(self, start: int, extent: list[tuple[int, int]], view: Tensor) -> Tensor | None:
        """Only once for a part, and only for a view of all its elements."""
        if start in self.claimed or (view.storage_offset(), _extent(view), view.dtype) != (start, extent, self.dtype):
            return None
        self.claimed.add(start)
        buffer = self.buffer = view.new_empty_strided(self.shape, self.strides) if self.buffer is None else self.buffer
        return buffer.as_strided(view.shape, view.stride(), start - self.offset)

    def release(self) -> Tensor | None:
        buffer, self.buffer, self.claimed = self.buffer, None, set()
        return buffer


def _extent(view: Tensor) -> list[tuple[int, int]]:
    """Strides and sizes with adjoining dimensions merged. Views of the same elements have the same."""
    merged: list[tuple[int, int]] = []
    for stride, size in sorted(pair for pair in zip(view.stride(), view.shape, strict=True) if pair[1] != 1):
        if merged and merged[-1][0] * merged[-1][1] == stride:
            stride, inner = merged.pop()
            size *= inner
        merged.append((stride, size))
    return merged


def _layout(view: Tensor) -> tuple[Any, ...]:
    strides = [stride for stride, size in zip(view.stride(), view.shape, strict=True) if size > 1]
    return id(view.untyped_storage()), view.storage_offset(), strides


class _Split(FirstOrder):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, sizes: list[int], gradient: _Gradient) -> tuple[Tensor, ...]:
        ctx.sizes, ctx.gradient = sizes, gradient
        return whole.split(sizes, -1)

    @staticmethod
    def gradients(ctx: Any, saved: Sequence[Any], *gradients: Tensor) -> tuple[Tensor, None, None]:
        buffer = ctx.gradient.release()
        if buffer is None:
            return torch.cat(gradients, -1), None, None
        for part, gradient in zip(buffer.split(ctx.sizes, -1), gradients, strict=True):
            if part.numel() and _layout(part) != _layout(gradient):
                aliased = gradient.untyped_storage() is buffer.untyped_storage()
                part.copy_(gradient.clone() if aliased else gradient)
        return buffer, None, None
