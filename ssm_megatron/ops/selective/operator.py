from typing import Any

from torch import Tensor

from ssm_megatron.ops.arguments import Shapes, checked_limit
from ssm_megatron.ops.backends import Backend
from ssm_megatron.ops.backends.interface import ScanInputs, ScanOptions, compute_dtype
from ssm_megatron.ops.backends.splitting import Destinations
from ssm_megatron.ops.compiling import compilable, state_dtype
from ssm_megatron.ops.dispatch import Operator
from ssm_megatron.ops.sequence import Result, run_on_segments, run_scan
from ssm_megatron.parallel.boundaries import Boundaries
from ssm_megatron.parallel.context import ContextParallel, Placement
from ssm_megatron.parallel.transitions import Rate

SELECTIVE_SCAN = Operator("selective_scan", __package__)


def _empty_state(sequences: int, A: Tensor, **others: Any) -> Tensor:
    return A.new_empty(sequences, *A.shape, dtype=state_dtype(A, *others.values()))


@compilable(_empty_state)
def selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
    state: Tensor | None = None,
    return_state: bool = False,
    cu_seqlens: Boundaries | None = None,
    mask: Tensor | None = None,
    cp: ContextParallel | None = None,
    backend: str | Backend = "auto",
    gradient_out: Destinations | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Mamba-1's scan: the recurrence of `ssd`, with a step for each channel and a rate for each state element.

    x, z, dt [B,L,C]. A [C,N], negative. B, C [B,L,N], or [B,L,G,N] shared by neighbouring channels.
    D, dt_bias [C]. state [S,C,N], returned in at least float32. Returns (y, leaving state or None).
    """
    shapes = Shapes("selective_scan")
    shapes.check("x", x, "B L C")
    shapes.check("dt", dt, "B L C")
    shapes.check("A", A, "C N")
    shapes.check("B", B, "B L N", "B L G N")
    shapes.check("C", C, "B L N" if B.dim() == 3 else "B L G N")
    if B.dim() == 3:
        B, C, shapes.sizes["G"] = B[:, :, None], C[:, :, None], 1
    shapes.check_divides("G", "C")
    shapes.check_optional("D", D, "C")
    shapes.check_optional("z", z, "B L C")
    shapes.check_optional("dt_bias", dt_bias, "C")
    placement = shapes.locate(x, cu_seqlens, mask, cp)
    shapes.check_optional("state", state, "S C N")
    inputs = ScanInputs(x, dt, A, B, C, D, z, dt_bias)
    gradient_out = shapes.check_destinations(gradient_out, "x", "dt", "z")
    options = ScanOptions(bool(dt_softplus), checked_limit(shapes, dt_limit), None, gradient_out)
    kernels = SELECTIVE_SCAN.select(backend, *inputs, state, state_size=shapes["N"])

    def scan(placement: Placement, **tokens: Tensor) -> Result:
        return run_scan(kernels, inputs._replace(**tokens), options, Rate(A), state, return_state, placement)

    state_bytes = A.numel() * compute_dtype(*inputs, state).itemsize
    return run_on_segments(scan, {"x": x, "dt": dt, "B": B, "C": C, "z": z}, mask, placement, cp, 2 * state_bytes)
