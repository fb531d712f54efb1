"""The decode step of `causal_conv`."""

import torch
from torch import Tensor

from ssm_megatron.ops.arguments import Shapes
from ssm_megatron.ops.backends import Backend
from ssm_megatron.ops.compiling import compilable_step
from ssm_megatron.ops.dispatch import Operator
from ssm_megatron.ops.sequence import on_device

CONV_UPDATE = Operator("conv_update", __package__, ("torch", "triton"))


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
    backend: str | Backend = "auto",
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
    shapes.check_row_indices("positions", positions)
    shapes.check_slots(slots)
    halo = shapes.sizes["W-1"] = shapes["W"] - 1
    shapes.check("state", state, "S W-1 C", "S T C")
    capacity = state.shape[1]
    if capacity < halo:
        raise shapes.error(f"the state must hold at least W-1={halo} inputs, not {capacity}")

    kernels = CONV_UPDATE.select(backend, x, state, weight, bias)
    with on_device(x.device):
        return kernels.step(state, x, weight, bias, activation is not None, positions, slots)
