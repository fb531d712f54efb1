"""A split along the channels whose backward need not concatenate.

The parts' gradients share one buffer, laid out as the whole is. A kernel's backward may claim a part's place in
it and write there. Gradients that arrive from anywhere else are copied in, so claiming is never required.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor


class _Mirror:
    """The gradient of one whole, which exists from the first claim until the split's backward hands it on."""

    def __init__(self, whole: Tensor, sizes: Sequence[int]) -> None:
        self.shape, self.strides, self.dtype, self.offset = (
            whole.shape,
            whole.stride(),
            whole.dtype,
            whole.storage_offset(),
        )
        parts = whole.split(list(sizes), -1)
        self.parts = {part.storage_offset(): _extent(part) for part in parts if part.numel()}
        self.buffer: Tensor | None = None
        self.claimed: set[int] = set()

    def claim(self, view: Tensor) -> Tensor | None:
        start = int(view.storage_offset())
        if start in self.claimed or view.dtype != self.dtype or self.parts.get(start) != _extent(view):
            return None
        self.claimed.add(start)
        buffer = self.buffer = view.new_empty_strided(self.shape, self.strides) if self.buffer is None else self.buffer
        return buffer.as_strided(view.shape, view.stride(), start - self.offset)

    def release(self) -> Tensor | None:
        buffer, self.buffer, self.claimed = self.buffer, None, set()
        return buffer


# By storage, which a part shares with the views that reach a kernel.
_mirrors: WeakKeyDictionary[torch.UntypedStorage, _Mirror] = WeakKeyDictionary()


def split(whole: Tensor, sizes: Sequence[int]) -> tuple[Tensor, ...]:
    """`whole.split(sizes, -1)`."""
    is_wanted = torch.is_grad_enabled() and whole.requires_grad and not torch.compiler.is_dynamo_compiling()
    if not (is_wanted and whole.stride(-1) == 1 and _is_dense(whole)):
        return whole.split(list(sizes), -1)
    return _Split.apply(whole, list(sizes))


def claim_gradient(view: Tensor) -> Tensor | None:
    """An unwritten tensor for the gradient of `view`, if that views exactly one part that nothing has claimed."""
    mirror = _mirrors.get(view.untyped_storage())
    return None if mirror is None else mirror.claim(view)


def _extent(view: Tensor) -> list[tuple[int, int]]:
    """Strides and sizes with adjoining dimensions merged. Views of the same elements have the same."""
    merged: list[tuple[int, int]] = []
    for stride, size in sorted(pair for pair in zip(view.stride(), view.shape, strict=True) if pair[1] != 1):
        if merged and merged[-1][0] * merged[-1][1] == stride:
            stride, inner = merged.pop()
            size *= inner
        merged.append((stride, size))
    return merged


def _is_dense(whole: Tensor) -> bool:
    return _extent(whole) == [(1, whole.numel())]


def _layout(view: Tensor) -> tuple[Any, ...]:
    strides = [stride for stride, size in zip(view.stride(), view.shape, strict=True) if size > 1]
    return id(view.untyped_storage()), view.storage_offset(), strides


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
        ctx.sizes = sizes
        ctx.mirror = _mirrors[whole.untyped_storage()] = _Mirror(whole, sizes)
        return whole.split(sizes, -1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        buffer = ctx.mirror.release()
        if buffer is None:
            return torch.cat(gradients, -1), None
        for place, gradient in zip(buffer.split(ctx.sizes, -1), gradients, strict=True):
            if place.numel() and _layout(place) != _layout(gradient):
                aliased = gradient.untyped_storage() is buffer.untyped_storage()
                place.copy_(gradient.clone() if aliased else gradient)
        return buffer, None
