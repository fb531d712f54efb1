"""The decode step of `modal_conv`."""

import torch
from torch import Tensor

from ssm_megatron.ops.arguments import Shapes
from ssm_megatron.ops.backends import Backend
from ssm_megatron.ops.compiling import compilable_step
from ssm_megatron.ops.dispatch import Operator
from ssm_megatron.ops.modal.modes import ModalInputs
from ssm_megatron.ops.sequence import on_device

MODAL_UPDATE = Operator("modal_update", __package__, ("torch", "triton"))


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
    backend: str | Backend = "auto",
) -> Tensor:
    """One token of `modal_conv`, which advances `state` [S,C,N]. Returns y [B,C].

    x [B,C]. log_poles, residues [G,N]; or real pairs [G,N,2], with state [S,C,N,2]. D [C].
    """
    shapes = Shapes("modal_update")
    shapes.check("x", x, "B C")
    shapes.check_slots(slots)
    shapes.sizes["parts"] = 2
    shapes.check("log_poles", log_poles, "G N", "G N parts")
    form = "N parts" if log_poles.dim() == 3 else "N"
    shapes.check("residues", residues, f"G {form}")
    shapes.check("state", state, f"S C {form}")
    shapes.check_divides("G", "C")
    shapes.check_optional("D", D, "C")

    in_parts = (shapes["G"], shapes["N"], -1)
    inputs = ModalInputs(x, log_poles.reshape(in_parts), residues.reshape(in_parts), D)
    kernels = MODAL_UPDATE.select(backend, *inputs, state, state_size=shapes["N"])
    with on_device(x.device):
        return kernels.step(state, inputs, slots)
