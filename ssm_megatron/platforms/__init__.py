"""All that differs between devices, one module for each. To add a device, subclass `Platform` and list it below.

Code that has a tensor asks `of(tensor.device)`. `Tensor.is_cuda` and `torch.cuda.is_available` are no guide: some
packages that adapt torch to another device make both true.
"""

import contextlib
import os
from typing import Any

import torch

from ssm_megatron.platforms.base import Platform
from ssm_megatron.platforms.cpu import CPU
from ssm_megatron.platforms.cuda import CUDA
from ssm_megatron.platforms.meta import META
from ssm_megatron.platforms.npu import NPU

ALL = (NPU, CUDA, CPU, META)  # a job runs on the first that is available
_BY_TYPE = {platform.type: platform for platform in ALL}


def current() -> Platform:
    return next(platform for platform in ALL if platform.is_available())


def of(device: torch.device | str) -> Platform:
    """That of a device or a device type. The torch backend runs on any, so a type need not be listed."""
    kind = device if isinstance(device, str) else device.type
    return _BY_TYPE[kind] if kind in _BY_TYPE else Platform(kind)


def served_by(backend: str) -> Platform:
    """The accelerator that a recipe with this backend is meant for: a GPU, unless the backend is another's own."""
    return next((own for own in ALL if own.is_accelerator and own.preferred_backend == backend), CUDA)


def set_environment(*, timeout: float, deterministic: bool, tensor_parallel: bool) -> None:
    """Sets the variables of every platform, because finding the current one may already start its runtime."""
    for platform in ALL:
        for name, value in platform.environment(timeout, deterministic, tensor_parallel).items():
            os.environ.setdefault(name, value)


def made_current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    platform = of(device)
    return platform.runtime.device(device) if platform.launches_on_current_device else contextlib.nullcontext()


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()
