"""Which Triton this is. triton-ascend takes the place of the `triton` package, and is built on Triton 3.2."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
import triton.backends

ASCEND: bool = "ascend" in triton.backends.backends
INTERPRETED: bool = os.environ.get("TRITON_INTERPRET") == "1" if ASCEND else triton.knobs.runtime.interpret

# Ascend allows 65,535. Triton compiles once for all multiples of 16, so later launches reuse the first one's kernel.
MAX_PROGRAMS = 65_520

_IS_3_6 = triton.__version__.startswith("3.6.")
_AS_IT_IS = contextlib.nullcontext()


@contextlib.contextmanager
def _without_thread_transposes() -> Iterator[None]:
    """On gfx942, that pass of Triton 3.6 fails on a product whose operand is scaled by a loaded row."""
    with triton.knobs.amd.scope():
        triton.knobs.amd.use_in_thread_transpose = False
        yield


def grid(kernel: Any, programs: int) -> Callable[..., None]:
    """`kernel[(programs,)]`. On Ascend that may take several launches, each told the number of its first program."""

    def launch(*arguments: Any, **constants: Any) -> None:
        if not ASCEND:
            # Triton 3.10 stops fusing multiplications with additions by default.
            with _without_thread_transposes() if torch.version.hip and _IS_3_6 else _AS_IT_IS:
                kernel[(programs,)](*arguments, first_program=None, enable_fp_fusion=True, **constants)
            return
        constants = {name: value for name, value in constants.items() if name not in ("num_warps", "num_stages")}
        for first in range(0, programs, MAX_PROGRAMS):
            kernel[(min(MAX_PROGRAMS, programs - first),)](*arguments, first_program=first, **constants)

    return launch


def product_precision(dtype: torch.dtype) -> str | None:
    """The `input_precision` of `tl.dot`. triton-ascend has neither TF32 nor a default."""
    if ASCEND:
        return "ieee"
    if dtype != torch.float32:
        return None
    if torch.version.hip:
        return "ieee"
    # Three TF32 products match float32 on tensor cores.
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"
