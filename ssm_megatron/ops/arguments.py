"""Argument checks whose errors name the operator, the argument and the shape that was expected."""

import math

import torch
from torch import Tensor

from ssm_megatron.ops.backends.splitting import Destinations
from ssm_megatron.parallel.boundaries import Boundaries
from ssm_megatron.parallel.context import ContextParallel, Placement, locate_tokens

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Shapes:
    """Checks tensors against patterns such as "B L H P". A letter takes its size from the first tensor with it."""

    def __init__(self, operator: str) -> None:
        self.operator = operator
        self.sizes: dict[str, int] = {}
        self.first: tuple[str, torch.device] | None = None  # the tensor that sets the device

    def __getitem__(self, letter: str) -> int:
        return self.sizes[letter]

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.operator}: {message}")

    def check_optional(self, name: str, tensor: Tensor | None, *patterns: str) -> None:
        if tensor is not None:
            self.check(name, tensor, *patterns)

    def check(self, name: str, tensor: Tensor, *patterns: str) -> None:
        if not isinstance(tensor, Tensor) or tensor.dtype not in _FLOATS:
            found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise self.error(f"{name} must be a floating-point tensor, not {found}")
        self._check_device(name, tensor)
        self._match(name, tensor, patterns)

    def locate(
        self, x: Tensor, cu_seqlens: Boundaries | None, mask: Tensor | None, cp: ContextParallel | None
    ) -> Placement:
        """Checks what every sequence operator takes, and sets S."""
        if mask is not None:
            if mask.dtype != torch.bool:
                raise self.error(f"mask must be bool, not {mask.dtype}")
            self._match("mask", mask, ("B L",))
        placement = locate_tokens(x, cu_seqlens, cp)
        self.sizes["S"] = placement.sequences
        return placement

    def check_row_indices(self, name: str, indices: Tensor | None) -> None:
        if indices is None:
            return
        if indices.dtype not in (torch.int32, torch.int64) or indices.shape != (self["B"],):
            raise self.error(f"{name} must be int32 or int64 [B={self['B']}], not {indices.dtype} {[*indices.shape]}")
        self._check_device(name, indices)

    def check_slots(self, slots: Tensor | None) -> None:
        self.check_row_indices("slots", slots)
        if slots is None:
            self.sizes["S"] = self["B"]

    def check_destinations(self, gradient_out: Destinations | None, *names: str) -> Destinations:
        for name, destination in (gradient_out or {}).items():
            if name not in names or not (destination is None or callable(destination)):
                raise self.error(f"gradient_out maps {', '.join(names)} to destinations from `split`; see its {name!r}")
        return gradient_out or {}

    def check_chunk_size(self, size: int | None) -> None:
        if size is not None and (not isinstance(size, int) or size < 1):
            raise self.error(f"chunk_size must be a positive integer, not {size!r}")

    def check_divides(self, part: str, whole: str) -> None:
        if self[whole] % self[part]:
            raise self.error(f"{part}={self[part]} must divide {whole}={self[whole]}")

    def _check_device(self, name: str, tensor: Tensor) -> None:
        first, device = self.first = self.first or (name, tensor.device)
        if tensor.device != device:
            raise self.error(f"{name} is on {tensor.device}, but {first} is on {device}")

    def _match(self, name: str, tensor: Tensor, patterns: tuple[str, ...]) -> None:
        shape, sizes = tensor.shape, self.sizes
        for letters in map(str.split, patterns):
            if len(letters) == len(shape) and shape == tuple(map(sizes.get, letters, shape)):
                if 0 in shape:
                    for key, size in zip(letters, shape, strict=True):
                        if size == 0 and key not in ("L", "W-1") and "dim" not in key:
                            raise self.error(f"{name} has {key}=0")
                sizes.update(zip(letters, shape, strict=True))
                return
        expected = " or ".join(
            "[" + ", ".join(f"{key}={self[key]}" if key in self.sizes else key for key in pattern.split()) + "]"
            for pattern in patterns
        )
        raise self.error(f"{name} must be {expected}, not {list(tensor.shape)}")


def checked_limit(shapes: Shapes, dt_limit: tuple[float, float] | None) -> tuple[float, float] | None:
    if dt_limit is None:
        return None
    if len(dt_limit) != 2 or any(map(math.isnan, dt_limit)) or dt_limit[0] > dt_limit[1]:
        raise shapes.error(f"dt_limit must be (lowest, highest), not {dt_limit}")
    return float(dt_limit[0]), float(dt_limit[1])
