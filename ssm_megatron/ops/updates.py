"""Decode steps that change a cache of states in place.

A cache may be a strided view, of any float type: sums are at least float32, and only what is stored is rounded.
`slots` [B] names each row's place among the S of the cache, no place twice; without it S = B. A row with a negative
slot is padding: it gives zero and changes nothing.

Nothing here reads a value on the host, so that a CUDA graph can capture it. Nothing is differentiable.
"""

import torch
from torch import Tensor

from ssm_megatron.ops import dispatch
from ssm_megatron.ops.arguments import Shapes, checked_limit
from ssm_megatron.ops.backends.interface import ModalInputs, ScanInputs, ScanOptions
from ssm_megatron.ops.compiling import compilable_step
from ssm_megatron.ops.sequence import on_device


@compilable_step
@torch.no_grad()
def conv_update(
    state: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    positions: Tensor | None = None,
    slots: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """`causal_conv` of x [B,L,C] after the inputs in `state` [S,T,C], which then holds the newest T >= W-1.

    `state` is oldest first. With `positions` [B] it is a ring instead: a row's token t goes to (position + t) % T.
    """
    shapes = Shapes("conv_update")
    shapes.check("x", x, "B L C")
    shapes.check("weight", weight, "G W")
    shapes.check_divides("G", "C")
    shapes.check_optional("bias", bias, "C")
    if activation not in (None, "silu", "swish"):
        raise shapes.error(f"activation must be None, 'silu' or 'swish', not {activation!r}")
    _check_row_indices(shapes, "positions", positions)
    _check_slots(shapes, slots)
    halo = shapes.sizes["W-1"] = shapes["W"] - 1
    shapes.check("state", state, "S W-1 C", "S T C")
    capacity = state.shape[1]
    if capacity < halo:
        raise shapes.error(f"the state must hold at least W-1={halo} inputs, not {capacity}")

    kernels = dispatch.select(backend, "conv_update", x, state, weight, bias)
    with on_device(x.device):
        return kernels.conv_update(state, x, weight, bias, activation is not None, positions, slots)


@compilable_step
@torch.no_grad()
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
    backend: str = "auto",
) -> Tensor:
    """One token of `ssd` or `selective_scan`, which advances `state` [S,H,P,N]. Returns y [B,H,P].

    x, z [B,H,P]. dt [B,H] or [B,H,P]. A [H] or [H,P,N]. B, C [B,G,N]. D, dt_bias [H] or [H,P].
    Mamba-1 is the case of one head for each group.
    """
    shapes = Shapes("scan_update")
    shapes.check("x", x, "B H P")
    _check_slots(shapes, slots)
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
    kernels = dispatch.select(backend, "scan_update", *inputs, state, state_size=shapes["N"])
    with on_device(x.device):
        return kernels.scan_update(state, inputs, ScanOptions(bool(dt_softplus), limit, None), slots)


@compilable_step
@torch.no_grad()
def modal_update(
    state: Tensor,
    x: Tensor,
    log_poles: Tensor,
    residues: Tensor,
    *,
    D: Tensor | None = None,
    slots: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """One token of `modal_conv`, which advances `state` [S,C,N]. Returns y [B,C].

    x [B,C]. log_poles, residues [G,N]; or real pairs [G,N,2], with state [S,C,N,2]. D [C].
    """
    shapes = Shapes("modal_update")
    shapes.check("x", x, "B C")
    _check_slots(shapes, slots)
    shapes.sizes["parts"] = 2
    shapes.check("log_poles", log_poles, "G N", "G N parts")
    form = "N parts" if log_poles.dim() == 3 else "N"
    shapes.check("residues", residues, f"G {form}")
    shapes.check("state", state, f"S C {form}")
    shapes.check_divides("G", "C")
    shapes.check_optional("D", D, "C")

    inputs = ModalInputs(
        x, log_poles.reshape(in_parts := (shapes["G"], shapes["N"], -1)), residues.reshape(in_parts), D
    )
    kernels = dispatch.select(backend, "modal_update", *inputs, state, state_size=shapes["N"])
    with on_device(x.device):
        return kernels.modal_update(state, inputs, slots)


def _check_row_indices(shapes: Shapes, name: str, indices: Tensor | None) -> None:
    if indices is None:
        return
    if indices.dtype not in (torch.int32, torch.int64) or indices.shape != (shapes["B"],):
        raise shapes.error(f"{name} must be int32 or int64 [B={shapes['B']}], not {indices.dtype} {[*indices.shape]}")
    if indices.device != shapes.device:
        raise shapes.error(f"{name} is on {indices.device}, but x is on {shapes.device}")


def _check_slots(shapes: Shapes, slots: Tensor | None) -> None:
    _check_row_indices(shapes, "slots", slots)
    if slots is None:
        shapes.sizes["S"] = shapes["B"]
