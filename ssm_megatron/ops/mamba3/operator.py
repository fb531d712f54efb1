from typing import Any

from torch import Tensor

from ssm_megatron.ops.arguments import Shapes
from ssm_megatron.ops.backends import Backend
from ssm_megatron.ops.backends.interface import compute_dtype
from ssm_megatron.ops.backends.splitting import Destinations
from ssm_megatron.ops.compiling import compilable, compilable_step, state_dtype
from ssm_megatron.ops.dispatch import Operator
from ssm_megatron.ops.mamba3.interface import (
    Mamba3Inputs,
    Mamba3Options,
    joined_state,
    split_state,
    state_shape,
    stored_token,
)
from ssm_megatron.ops.mamba3.previous import ScanWithShare, with_share
from ssm_megatron.ops.mamba3.transition import Turning
from ssm_megatron.ops.sequence import Result, on_device, run_on_segments, run_scan
from ssm_megatron.parallel.boundaries import Boundaries
from ssm_megatron.parallel.context import ContextParallel, Placement
from ssm_megatron.parallel.halo import previous_tokens

MAMBA3 = Operator("mamba3", __package__)
MAMBA3_UPDATE = Operator("mamba3_update", __package__, ("torch", "triton"))

MOST_RANKS = 16  # a token's ranks lie in one tile
_TOKENS = ("x", "dt", "A", "B", "C", "trapezoid", "angles", "z")
_HEAD_STATE = "PN+R(P+N)"


def _empty_state(sequences: int, x: Tensor, B: Tensor, **others: Any) -> Tensor:
    return x.new_empty(sequences, *state_shape(x.shape[2:], B.shape[-1]), dtype=state_dtype(x, B, *others.values()))


@compilable(_empty_state)
def mamba3(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    trapezoid: Tensor,
    angles: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    B_bias: Tensor | None = None,
    C_bias: Tensor | None = None,
    chunk_size: int | None = None,
    state: Tensor | None = None,
    return_state: bool = False,
    cu_seqlens: Boundaries | None = None,
    mask: Tensor | None = None,
    cp: ContextParallel | None = None,
    backend: str | Backend = "auto",
    gradient_out: Destinations | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Mamba-3's scan. Returns (y, leaving state or None).

        X = x (B + B_bias)                                        an outer product
        h = exp(dt A) turn(h + (1 - trapezoid) dt X_before) + trapezoid dt X
        y = (h . (C + C_bias) + D x) * silu(z)

    `turn` takes columns 2i and 2i+1 as a complex number, and multiplies it by exp(-1j dt angles[i]). That equals a
    rotary embedding of B and C by the running sum of `dt angles`.

    x, z [B,L,H,P]. dt, A, trapezoid [B,L,H]: positive, negative, and from 0 to 1. angles [B,L,F], for the first F
    pairs. B, C [B,L,G,N]; neighbouring heads share a group. D [H]. B_bias, C_bias [H,N].

    With R inputs and outputs (MIMO), up to 16, x, z and y are [B,L,R,H,P], B and C are [B,L,R,G,N], and the biases are
    [H,R,N]. X is then the sum over the ranks, and each rank reads the one h.

    state [S,H,PN+R(P+N)], returned in at least float32, has each head's h [P,N], and then for each rank the last
    token's x and B + B_bias. `chunk_size` changes speed and memory, not results.
    """
    shapes = Shapes("mamba3")
    inputs = _checked(shapes, "B L", Mamba3Inputs(x, dt, A, B, C, trapezoid, angles, D, z, B_bias, C_bias))
    shapes.check_chunk_size(chunk_size)
    placement = shapes.locate(x, cu_seqlens, mask, cp)
    shapes.check_optional("state", state, f"S H {_HEAD_STATE}")
    options = Mamba3Options(chunk_size, shapes.check_destinations(gradient_out, "x", "z"))
    kernels, dtype = MAMBA3.select(backend, *inputs, state, state_size=shapes["N"]), compute_dtype(*inputs, state)
    matrix, token = (None, None) if state is None else split_state(state.to(dtype), shapes["P"], shapes["N"])

    def scan(placement: Placement, **tokens: Tensor) -> Result:
        own = inputs._replace(**tokens)
        if dtype != compute_dtype(*own):  # only the state is float64
            own = own._replace(dt=own.dt.to(dtype))
        has_previous = state is not None or placement.group is not None
        if has_previous or return_state:
            previous, last = previous_tokens(
                lambda at: stored_token(own.x[at], own.B[at], own.B_bias, dtype),
                *(placement, token, return_state, x.device),
            )
        chosen = kernels
        if has_previous:
            chosen, own = ScanWithShare(kernels), with_share(own, previous, placement.segments)
        y, leaving = run_scan(chosen, own, options, Turning(), matrix, return_state, placement)
        return y, None if leaving is None else joined_state(leaving, last)

    tokens = {name: getattr(inputs, name) for name in _TOKENS}
    state_bytes = shapes["H"] * shapes[_HEAD_STATE] * dtype.itemsize
    y, leaving = run_on_segments(scan, tokens, mask, placement, cp, 2 * state_bytes)
    return y.view(x.shape), leaving


@compilable_step
def mamba3_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    trapezoid: Tensor,
    angles: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    B_bias: Tensor | None = None,
    C_bias: Tensor | None = None,
    slots: Tensor | None = None,
    backend: str | Backend = "auto",
) -> Tensor:
    """One token of `mamba3`, which advances `state`. The tokens' tensors, and y, have no dimension L."""
    shapes = Shapes("mamba3_update")
    inputs = _checked(shapes, "B", Mamba3Inputs(x, dt, A, B, C, trapezoid, angles, D, z, B_bias, C_bias))
    shapes.check_slots(slots)
    shapes.check("state", state, f"S H {_HEAD_STATE}")
    kernels = MAMBA3_UPDATE.select(backend, *inputs, state, state_size=shapes["N"])
    with on_device(x.device):
        return kernels.step(state, inputs, slots).view(x.shape)


def _checked(shapes: Shapes, leading: str, inputs: Mamba3Inputs) -> Mamba3Inputs:
    """The inputs with their dimension of ranks."""
    shapes.check("x", inputs.x, f"{leading} H P", f"{leading} R H P")
    ranks = "R" if "R" in shapes.sizes else ""
    for name in ("dt", "A", "trapezoid"):
        shapes.check(name, getattr(inputs, name), f"{leading} H")
    shapes.check("B", inputs.B, f"{leading} {ranks} G N")
    shapes.check("C", inputs.C, f"{leading} {ranks} G N")
    shapes.check_divides("G", "H")
    shapes.check("angles", inputs.angles, f"{leading} F")
    shapes.check_optional("D", inputs.D, "H")
    shapes.check_optional("z", inputs.z, f"{leading} {ranks} H P")
    shapes.check_optional("B_bias", inputs.B_bias, f"H {ranks} N")
    shapes.check_optional("C_bias", inputs.C_bias, f"H {ranks} N")
    if 2 * shapes["F"] > shapes["N"]:
        raise shapes.error(f"F={shapes['F']} angles turn {2 * shapes['F']} columns, but there are N={shapes['N']}")
    if ranks and shapes["R"] > MOST_RANKS:
        raise shapes.error(f"there may be at most {MOST_RANKS} ranks, not R={shapes['R']}")
    shapes.sizes[_HEAD_STATE] = state_shape(inputs.x.shape[len(leading.split()) :], shapes["N"])[1]
    if ranks:
        return inputs
    dims = {"x": -3, "z": -3, "B": -3, "C": -3, "B_bias": -2, "C_bias": -2}
    given = {name: tensor for name in dims if (tensor := getattr(inputs, name)) is not None}
    return inputs._replace(**{name: tensor.unsqueeze(dims[name]) for name, tensor in given.items()})
