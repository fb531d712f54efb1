"""The tuner's problems."""

import math
from typing import Any

import torch
from torch import Tensor

from ssm_megatron.ops.backends.triton.trials import Tensors, Trial
from ssm_megatron.ops.conv.interface import ConvInputs


class ConvTrial(Trial):
    operator = "causal_conv"

    def plausible(self, name: str, values: Tensor) -> Tensor:
        return values / math.sqrt(values.shape[1]) if name == "weight" else values

    def state(self) -> tuple[tuple[int, ...], torch.dtype]:
        x = self.tensors["x"]
        return (self.tensors["weight"].shape[1] - 1, x.shape[2]), x.dtype

    def run(self, kernels: Any, tensors: dict[str, Tensor], dy: Tensor, d_leaving: Tensor | None) -> Tensors:
        conv, x, weight, bias = kernels.causal_conv(*map(tensors.get, ("x", "weight", "bias")))
        call = ConvInputs(x, weight, bias, tensors.get("entering")), self.options["silu"], self.segments
        with torch.no_grad():
            y, (dx, d_weight, d_bias, d_entering) = conv.forward(*call), conv.backward(*call, dy, None)
        if len(weight) != len(tensors["weight"]):  # this backend gave each channel a filter of its own
            d_weight = d_weight.unflatten(0, (len(tensors["weight"]), -1)).sum(1)
        return {"y": y, "d_x": dx, "d_weight": d_weight, "d_bias": d_bias, "d_entering": d_entering}
