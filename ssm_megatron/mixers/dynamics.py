"""The parameters that set a recurrence keep their precision and their marks when torch puts others in their place."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

MARKS = {"_no_weight_decay": True, "_sets_recurrence": True}  # users may set the first on any parameter


def widened(values: Tensor) -> Tensor:
    """In at least float32. `functional_call` can put 16-bit values in a parameter's place."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


class HoldsDynamics(nn.Module):
    """FSDP2 swaps each parameter for its shard and back, through `__setattr__` if the class has its own."""

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Parameter):
            earlier = vars(self).get("_parameters", {}).get(name)
            if hasattr(earlier, "_sets_recurrence"):
                vars(value).update(MARKS)
                if is_sharded(earlier) and not is_sharded(value):
                    _undo_rounding(value, earlier)
        super().__setattr__(name, value)


def hold_dynamics(module: nn.Module) -> None:
    """A mixer may keep such parameters in any kind of module."""
    if not isinstance(module, HoldsDynamics):
        plain: type = type(module)
        module.__class__ = _holding(plain)


@functools.cache
def _holding(plain: type) -> type[HoldsDynamics]:
    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (plain,), module.__getstate__()

    return type(plain.__name__, (HoldsDynamics, plain), {"__reduce_ex__": reduce})


def _blank(plain: type) -> HoldsDynamics:
    return object.__new__(_holding(plain))


def is_sharded(parameter: Tensor) -> bool:
    """Whether it is a DTensor, whose module is slow to import."""
    return hasattr(parameter, "device_mesh")


@torch.no_grad()
def _undo_rounding(gathered: Any, shard: Any) -> None:
    """FSDP2 gathers all of a group's parameters in one type, and wants their gradients in that type.

    In bfloat16 a pole's angle is off by up to 0.008, which is a radian after 128 tokens.
    """
    narrow = gathered.grad_dtype
    if narrow is None or not narrow.itemsize < 4 <= shard.itemsize:
        return
    if gathered.dtype == narrow:
        gathered.data = torch.empty_like(gathered, dtype=torch.float32)
        gathered.grad_dtype = narrow
    gathered.data.copy_(shard.to(gathered.device).full_tensor())  # as `data`, since backward checks for changes
