"""mamba-ssm's own operators."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from benchmarks.peers import download, importing

_SSD = "mamba_ssm.ops.triton.ssd_combined"
_UPDATE = "mamba_ssm.ops.triton.selective_state_update"
_SCAN = "mamba_ssm.ops.selective_scan_interface"


@dataclass(frozen=True)
class MambaSsm:
    mamba_chunk_scan_combined: Callable[..., Any]
    selective_state_update: Callable[..., Any]
    selective_scan_fn: Callable[..., Any] | None  # None without its CUDA extension
    selective_scan_ref: Callable[..., Any]  # the same signature, in plain torch
    modules: dict[str, ModuleType]


def mamba_ssm(multiprocessors: int = 2) -> MambaSsm:
    """With TRITON_INTERPRET=1 they take CPU tensors, and from now on plan for a device of `multiprocessors`."""
    from benchmarks.peers import interpreter  # Triton's mode is fixed when it is imported, so not before this call

    interpreter.PROPERTIES.multi_processor_count = multiprocessors
    return _load()


@functools.cache
def _load() -> MambaSsm:
    from benchmarks.peers import interpreter

    try:
        extension = importlib.import_module("selective_scan_cuda")
    except ImportError:
        extension = ModuleType("selective_scan_cuda")
    package = download.folder(download.MAMBA_SSM) / "mamba_ssm"
    others = {"selective_scan_cuda": extension, "causal_conv1d": None}
    modules = importing.privately(package, [_SSD, _UPDATE, _SCAN], others)
    if interpreter.active():
        interpreter.adapt(modules.values())
    return MambaSsm(
        modules[_SSD].mamba_chunk_scan_combined,
        modules[_UPDATE].selective_state_update,
        modules[_SCAN].selective_scan_fn if hasattr(extension, "fwd") and not interpreter.active() else None,
        modules[_SCAN].selective_scan_ref,
        modules,
    )
