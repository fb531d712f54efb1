"""Muon's direction for one whole matrix, from `torch.optim.Muon`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def direction_of(momentum: Tensor) -> Tensor:
    """The step at a learning rate of 1: nearly orthogonal, downhill, and with about the root mean square of AdamW's.

    The Newton-Schulz iteration runs in the type of `momentum`.
    """
    step = torch.zeros_like(momentum)
    step.grad = momentum
    muon = torch.optim.Muon([step], lr=1, weight_decay=0, momentum=0, nesterov=False, adjust_lr_fn="match_rms_adamw")
    with _WithoutRounding():
        muon.step()
    return step


class _WithoutRounding(TorchFunctionMode):
    """torch always iterates in bfloat16, where a difference in a gradient's last bit grows to about one percent."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.bfloat16 else func(*args, **kwargs or {})
