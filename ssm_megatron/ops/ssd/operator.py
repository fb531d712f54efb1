from typing import Any

from torch import Tensor

from ssm_megatron.ops.arguments import Shapes, checked_limit
from ssm_megatron.ops.backends import Backend
from ssm_megatron.ops.backends.interface import ScanInputs, ScanOptions, compute_dtype
from ssm_megatron.ops.backends.splitting import Destinations
from ssm_megatron.ops.compiling import compilable, compilable_step, state_dtype
from ssm_megatron.ops.dispatch import Operator
from ssm_megatron.ops.sequence import Result, on_device, run_on_segments, run_scan
from ssm_megatron.parallel.boundaries import Boundaries
from ssm_megatron.parallel.context import ContextParallel, Placement
from ssm_megatron.parallel.transitions import Rate

SSD = Operator("ssd", __package__)
SCAN_UPDATE = Operator("scan_update", __package__, ("torch", "triton"))


def _empty_state(sequences: int, x: Tensor, B: Tensor, **others: Any) -> Tensor:
    return x.new_empty(sequences, *x.shape[2:], B.shape[-1], dtype=state_dtype(x, B, *others.values()))


@compilable(_empty_state)
def ssd(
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
    chunk_size: int | None = None,
    state: Tensor | None = None,
    return_state: bool = False,
    cu_seqlens: Boundaries | None = None,
    mask: Tensor | None = None,
    cp: ContextParallel | None = None,
    backend: str | Backend = "auto",
    gradient_out: Destinations | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Mamba-2's scan. Returns (y, leaving state or None).

        d = clamp(softplus(dt + dt_bias), *dt_limit)    each part only if asked for
        h = exp(d A) h + d x B
        y = (h . C + D x) * silu(z)

    x, z [B,L,H,P]. dt [B,L,H]. A [H], negative. B, C [B,L,G,N]; neighbouring heads share a group.
    D [H] or [H,P]. dt_bias [H]. state [S,H,P,N], returned in at least float32.
    `chunk_size` is the number of tokens between stored states. It changes speed and memory, not results.
    """
    shapes = Shapes("ssd")
    shapes.check("x", x, "B L H P")
    shapes.check("dt", dt, "B L H")
    shapes.check("A", A, "H")
    shapes.check("B", B, "B L G N")
    shapes.check("C", C, "B L G N")
    shapes.check_divides("G", "H")
    shapes.check_optional("D", D, "H", "H P")
    shapes.check_optional("z", z, "B L H P")
    shapes.check_optional("dt_bias", dt_bias, "H")
    shapes.check_chunk_size(chunk_size)
    placement = shapes.locate(x, cu_seqlens, mask, cp)
    shapes.check_optional("state", state, "S H P N")
    inputs = ScanInputs(x, dt, A, B, C, D, z, dt_bias)
    gradient_out = shapes.check_destinations(gradient_out, "x", "dt", "B", "C", "z")
    options = ScanOptions(bool(dt_softplus), checked_limit(shapes, dt_limit), chunk_size, gradient_out)
    kernels = SSD.select(backend, *inputs, state, state_size=shapes["N"])

    def scan(placement: Placement, **tokens: Tensor) -> Result:
        rate = Rate(A[:, None, None])
        return run_scan(kernels, inputs._replace(**tokens), options, rate, state, return_state, placement)

    state_bytes = shapes["H"] * shapes["P"] * shapes["N"] * compute_dtype(*inputs, state).itemsize
    return run_on_segments(scan, {"x": x, "dt": dt, "B": B, "C": C, "z": z}, mask, placement, cp, 2 * state_bytes)


@compilable_step
def scan_update(
    state: Tensor,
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
    slots: Tensor | None = None,
    backend: str | Backend = "auto",
) -> Tensor:
    """One token of `ssd` or `selective_scan`, which advances `state` [S,H,P,N]. Returns y [B,H,P].

    x, z [B,H,P]. dt [B,H] or [B,H,P]. A [H] or [H,P,N]. B, C [B,G,N]. D, dt_bias [H] or [H,P].
    Mamba-1 is the case of one head for each group.
    """
    shapes = Shapes("scan_update")
    shapes.check("x", x, "B H P")
    shapes.check_slots(slots)
    shapes.check("state", state, "S H P N")
    shapes.check("dt", dt, "B H", "B H P")
    shapes.check("A", A, "H", "H P N")
    shapes.check("B", B, "B G N")
    shapes.check("C", C, "B G N")
    shapes.check_divides("G", "H")
    shapes.check_optional("D", D, "H", "H P")
    shapes.check_optional("z", z, "B H P")
    shapes.check_optional("dt_bias", dt_bias, "H", "H P")
    limit = checked_limit(shapes, dt_limit)

    inputs = ScanInputs(x, dt, A, B, C, D, z, dt_bias)
    kernels = SCAN_UPDATE.select(backend, *inputs, state, state_size=shapes["N"])
    with on_device(x.device):
        return kernels.step(state, inputs, ScanOptions(bool(dt_softplus), limit, None), slots)
