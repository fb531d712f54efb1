"""Kernels, chosen by name and imported on first use. No backend communicates with other ranks."""

import contextlib
import functools
import importlib
import logging
from collections.abc import Iterator
from typing import Any, Literal, cast, get_args

import torch

from ssm_megatron.ops.backends.interface import Backend, Request
from ssm_megatron.ops.backends.switches import NpuOptions

__all__ = ["BackendError", "BackendName"]

BackendName = Literal["auto", "reference", "torch", "triton", "npu"]
CONCRETE = ("npu", "triton", "torch", "reference")  # fastest first

logger = logging.getLogger("ssm_megatron")

# What `auto` stands for. `ssm_megatron_patches.apply(backend=...)` sets it.
DEFAULT = "auto"
# What `auto` tries first on each device type. The torch backend serves the rest.
PREFERRED: dict[str, str] = {"cuda": "triton", "npu": "npu"}
# The switches of the npu backend. `set_npu_options` and `ssm_megatron_patches.apply(npu=...)` set them.
NPU = NpuOptions()


class BackendError(RuntimeError):
    """The backend that was asked for cannot run this call."""


def check_name(name: str) -> None:
    if name not in get_args(BackendName):
        raise ValueError(f"unknown backend {name!r}; choose from {', '.join(get_args(BackendName))}")


def resolve(name: str, request: Request) -> str:
    """The backend that will serve `request`. Raises if the one named cannot."""
    check_name(name)
    name = DEFAULT if name == "auto" else name
    if name != "auto":
        if reason := declines(name, request):
            raise BackendError(f"the {name} backend cannot run {request.operator}: {reason}")
        return name
    preferred = PREFERRED.get(request.device_type, "torch")
    reason = declines(preferred, request)
    if reason and preferred == "npu":  # the torch backend would lose float64 unnoticed, or ignore a switch
        raise BackendError(f"the npu backend cannot run {request.operator}: {reason}")
    chosen = "torch" if reason else preferred
    _log_choice(request.operator, request.device_type, chosen, reason and f"{preferred} declined: {reason}")
    return chosen


def select(name: str, operator: str, x: torch.Tensor, *others: torch.Tensor | None, state_size: int = 0) -> Backend:
    request = Request(operator, x.device.type, frozenset(t.dtype for t in (x, *others) if t is not None), state_size)
    return cast(Backend, load(resolve(name, request)))


def ascend(name: str, operator: str, x: torch.Tensor, *others: torch.Tensor | None) -> Any:
    """The npu backend, if it serves this call, for what only it has a kernel of its own for. Otherwise None."""
    check_name(name)
    name = DEFAULT if name == "auto" else name
    if name == "npu" or (name in ("auto", "triton") and x.device.type == "npu"):
        return select("npu", operator, x, *others)
    return None


def set_npu_options(**switches: bool) -> None:
    """Sets the npu backend's switches for this process. Those not named return to their defaults."""
    global NPU
    NPU = NpuOptions(**switches)


@contextlib.contextmanager
def npu_options(options: NpuOptions) -> Iterator[None]:
    global NPU
    before, NPU = NPU, options
    try:
        yield
    finally:
        NPU = before


def declines(name: str, request: Request) -> str | None:
    backend = load(name)
    return backend if isinstance(backend, str) else backend.declines(request)


@functools.cache
def load(name: str) -> Backend | str:
    """The backend's module, or why there is none."""
    try:
        return cast(Backend, importlib.import_module(f"ssm_megatron.ops.backends.{name}"))
    except Exception as error:  # a broken installation can raise anything
        return f"importing it failed with {type(error).__name__}: {error}"


@functools.cache
def _log_choice(operator: str, device_type: str, chosen: str, reason: str | None) -> None:
    if reason:
        logger.warning("%s on %s uses the %s backend (%s)", operator, device_type, chosen, reason)
    else:
        logger.info("%s on %s uses the %s backend", operator, device_type, chosen)
