"""The tuner's problems."""

from typing import Any

import torch
from torch import Tensor

from ssm_megatron.ops.backends.triton.trials import Tensors, Trial
from ssm_megatron.ops.norm.interface import NormOptions


class NormTrial(Trial):
    operator, tokens, has_rows = "gated_rms_norm", ("x", "z"), False

    def run(self, kernels: Any, tensors: dict[str, Tensor], dy: Tensor, d_leaving: Tensor | None) -> Tensors:
        leaves, width = [tensor.requires_grad_() for tensor in tensors.values()], self.options["width"]
        options = NormOptions(1e-5, width, width, self.options["norm_before_gate"], None)
        y = kernels.gated_rms_norm(*map(tensors.get, ("x", "weight", "z", "bias")), options)
        gradients = torch.autograd.grad(y, leaves, dy)
        return {"y": y} | {f"d_{name}": gradient for name, gradient in zip(tensors, gradients, strict=True)}
