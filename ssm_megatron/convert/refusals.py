"""Checks that a source holds exactly the tensors that its settings describe."""

from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ssm_megatron.errors import UserError

PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
_LISTED = 6


def check_names(source: Path, present: Collection[str], needed: Sequence[str], spare: Collection[str] = ()) -> None:
    problems = []
    if dropped := sorted(set(present) - set(needed) - set(spare)):
        problems.append(f"has tensors that would be dropped: {listed(dropped)}")
    if missing := [name for name in needed if name not in present]:
        problems.append(f"lacks tensors that its settings call for: {listed(missing)}")
    if problems:
        raise UserError(f"{source} {'; and it '.join(problems)}")


def check_tensor(name: str, tensor: object, shape: Sequence[int | None]) -> Tensor:
    """None in `shape` allows any size."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in PRECISIONS or tensor.layout != torch.strided:
        kind = f"{tensor.dtype} in {tensor.layout}" if isinstance(tensor, Tensor) else type(tensor).__name__
        raise UserError(f"{name} is {kind}; only dense float32, bfloat16 and float16 tensors convert")
    sizes = zip(shape, tensor.shape, strict=False)
    if tensor.dim() != len(shape) or any(size not in (None, found) for size, found in sizes):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise UserError(f"{name} has shape {list(tensor.shape)}, but the settings call for [{wanted}]")
    return tensor.detach()


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_LISTED]) + (f" and {len(names) - _LISTED} more" if len(names) > _LISTED else "")
