"""The tuner's problems."""

import torch
from torch import Tensor

from ssm_megatron.ops.backends.triton.trials import ScanTrial
from ssm_megatron.ops.modal.modes import ModalInputs


class ModalTrial(ScanTrial):
    operator, inputs = "modal_conv", ModalInputs

    def plausible(self, name: str, values: Tensor) -> Tensor:
        return torch.cat([-0.02 * values[..., :1].exp(), values[..., 1:]], -1) if name == "log_poles" else values

    def state(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (self.tensors["x"].shape[2], self.tensors["log_poles"][0].numel()), torch.float32
