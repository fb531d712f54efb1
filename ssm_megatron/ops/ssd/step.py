"""The decode step of `ssd` and `selective_scan`."""

import torch
from torch import Tensor

from ssm_megatron.ops.arguments import Shapes, checked_limit
from ssm_megatron.ops.backends import Backend
from ssm_megatron.ops.backends.interface import ScanInputs, ScanOptions
from ssm_megatron.ops.compiling import compilable_step
from ssm_megatron.ops.dispatch import Operator
from ssm_megatron.ops.sequence import on_device

SCAN_UPDATE = Operator("scan_update", __package__, ("torch", "triton"))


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
