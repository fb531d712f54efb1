"""Picks the backend for a call. Each one runs it, or says why it declines.

An operator's folder has a module for each backend, named after it and imported on first use. `backends/` has one more
for those that can decline.
"""

import functools
import importlib
import logging
from typing import Any, NamedTuple

from torch import Tensor

from ssm_megatron import platforms
from ssm_megatron.ops.backends import Backend, BackendError, NpuOptions, Request, npu

CONCRETE = ("npu", "triton", "torch", "reference")  # fastest first
OPERATORS: dict[str, "Operator"] = {}

logger = logging.getLogger("ssm_megatron")


class Resolved(NamedTuple):
    """A `Backend` whose switches are known."""

    name: str
    npu: NpuOptions


_default = Resolved("auto", NpuOptions())


class Operator:
    """Registers an operator. `folder` is its package, and `backends` are those that have a module there."""

    def __init__(self, name: str, folder: str, backends: tuple[str, ...] = ("reference", "torch", "triton")) -> None:
        self.name, self.folder, self.backends = name, folder, backends
        self.load = functools.cache(lambda backend: importlib.import_module(f"{folder}.{backend}"))
        OPERATORS[name] = self

    def resolve(self, backend: str | Backend, x: Tensor, *others: Tensor | None, state_size: int = 0) -> Resolved:
        dtypes = frozenset(tensor.dtype for tensor in (x, *others) if tensor is not None)
        return resolve(backend, Request(self.name, x.device.type, dtypes, state_size))

    def select(self, backend: str | Backend, x: Tensor, *others: Tensor | None, state_size: int = 0) -> Any:
        """The kernels for these tensors: a module, or the `Kernels` of npu.py, which have the same names."""
        chosen = self.resolve(backend, x, *others, state_size=state_size)
        module = self.module_for(*chosen)
        return self.load(module).Kernels(chosen.npu) if module == "npu" else self.load(module)

    def module_for(self, name: str, switches: NpuOptions) -> str:
        """The torch module stands in for a missing one, or Triton's if the npu backend's switch `triton` says so."""
        if name == "npu" and name not in self.backends and switches.triton:
            name = "triton"
        return name if name in self.backends else "torch"


def default() -> Backend:
    return Backend(*_default)


def set_default(backend: Backend) -> Backend:
    """Sets what "auto" means in this process, and the switches if `backend` has any. Returns the earlier default."""
    global _default
    earlier, _default = default(), Resolved(backend.name, backend.npu or _default.npu)
    return earlier


def set_npu_options(**switches: bool) -> None:
    """Sets the npu backend's switches, for calls that bring none. Those not named return to their defaults."""
    set_default(Backend(_default.name, NpuOptions(**switches)))


def resolve(backend: str | Backend, request: Request) -> Resolved:
    """The backend that will serve `request`. Raises if none of its candidates can."""
    (asked, switches), passed_over = _with_default(backend), None
    for name in _candidates(asked, OPERATORS[request.operator], request.device_type):
        if (reason := _declines(name, switches, request)) is None:
            if asked == "auto":
                _log_choice(request.operator, request.device_type, name, passed_over)
            return Resolved(name, switches)
        passed_over = f"{name} declined: {reason}"
    raise BackendError(f"the {name} backend cannot run {request.operator}: {reason}")


def candidates(backend: str | Backend, request: Request) -> tuple[str, ...]:
    """The backends that `resolve` tries, in order."""
    return _candidates(_with_default(backend)[0], OPERATORS[request.operator], request.device_type)


def declines(backend: str | Backend, request: Request) -> str | None:
    """Why one of the `CONCRETE` backends cannot serve `request`, if it cannot."""
    return _declines(*_with_default(backend), request)


def _with_default(backend: str | Backend) -> tuple[str, NpuOptions]:
    backend = Backend.of(backend)
    return _default.name if backend.name == "auto" else backend.name, backend.npu or _default.npu


@functools.cache
def _candidates(asked: str, operator: Operator, device_type: str) -> tuple[str, ...]:
    names = [asked]
    if asked == "auto" or (asked == "triton" and asked not in operator.backends):
        platform = platforms.of(device_type)
        names = [platform.preferred_backend, *["torch"] * platform.falls_back]
    return tuple(dict.fromkeys(name if name in (*operator.backends, "npu") else "torch" for name in names))


def _declines(name: str, switches: NpuOptions, request: Request) -> str | None:
    if name == "npu" and (reason := npu.declines(request)):
        return reason
    operator = OPERATORS[request.operator]
    if operator.module_for(name, switches) != "triton":
        return None
    platform = _triton_platform()
    reason = platform if isinstance(platform, str) else platform.declines(request, operator.folder)
    if reason and name != "triton":
        return f"its option `triton` is on, and the Triton kernels decline: {reason}"
    return reason


@functools.cache
def _triton_platform() -> Any:
    """The module, or why there is none."""
    try:
        return importlib.import_module("ssm_megatron.ops.backends.triton.platform")
    except Exception as error:  # a broken installation can raise anything
        return f"importing it failed with {type(error).__name__}: {error}"


@functools.cache
def _log_choice(operator: str, device_type: str, chosen: str, reason: str | None) -> None:
    if reason:
        logger.warning("%s on %s uses the %s backend (%s)", operator, device_type, chosen, reason)
    else:
        logger.info("%s on %s uses the %s backend", operator, device_type, chosen)
