import torch

from ssm_megatron.ops.modal.operator import modal_conv, modal_update
from ssm_megatron.ops.samples import Draw, Problem, SequenceProblem


def problems(draw: Draw, length: int) -> dict[str, Problem]:
    log_poles = torch.stack([-0.02 * draw(4, 4).exp(), draw(4, 4)], -1)
    modes = {"log_poles": log_poles, "residues": draw(4, 4, 2), "D": draw(16)}
    whole = SequenceProblem(modal_conv, {"x": draw(2, length, 16)}, modes, state=(16, 4, 2))
    return {"modal_conv": whole, "modal_update": whole.step(modal_update)}
