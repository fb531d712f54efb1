"""mamba-ssm's Mamba-3 scan."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from benchmarks.peers import download, importing

_SISO = "mamba_ssm.ops.triton.mamba3.mamba3_siso_combined"


class Mamba3(NamedTuple):
    siso: Callable[..., Any]
    modules: list[ModuleType]


@functools.cache
def mamba_ssm_3() -> Mamba3:
    """It takes meta tensors too, and with TRITON_INTERPRET=1 those on the CPU."""
    from benchmarks.peers import interpreter  # Triton's mode is fixed when it is imported, so not before this call

    modules = importing.privately(download.folder(download.MAMBA_SSM) / "mamba_ssm", [_SISO])
    names = vars(modules[_SISO])
    for name in ("compute_dzdo", "compute_dqkv"):  # these assert it
        names[name] = patch.object(torch.Tensor, "is_cuda", True)(names[name])
    if interpreter.active():
        interpreter.adapt(modules.values())
        for module in modules.values():
            vars(module).update({name: plain for name, plain in _without_assembly().items() if name in vars(module)})
    return Mamba3(names["mamba3_siso_combined"], list(modules.values()))


def _without_assembly() -> dict[str, Callable[[Any], Any]]:
    """Its functions in PTX, which the interpreter cannot run."""
    import triton.language as tl

    def tanh(x: Any) -> Any:
        return 2 / (1 + tl.exp(-2 * x)) - 1

    return {
        "cos_approx": lambda x: tl.cos(x),
        "sin_approx": lambda x: tl.sin(x),
        "tanh_approx": tanh,
        "sech2_approx": lambda x: 1 - tanh(x) * tanh(x),
    }
