"""The tuner's problems."""

import torch
from torch import Tensor

from ssm_megatron.ops.backends.interface import ScanInputs, ScanOptions
from ssm_megatron.ops.backends.triton.trials import ScanTrial


class SsdTrial(ScanTrial):
    operator, inputs, tokens = "ssd", ScanInputs, ("x", "dt", "B", "C", "z")

    def plausible(self, name: str, values: Tensor) -> Tensor:
        if name in ("dt", "dt_bias"):
            return values - 2 * (name == "dt") if self.options["dt_softplus"] else 0.1 * values.abs()
        return -0.1 * (0.7 * values).exp() if name == "A" else values

    def state(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (*self.tensors["x"].shape[2:], self.tensors["B"].shape[-1]), torch.float32

    def scan_options(self) -> ScanOptions:
        return ScanOptions(self.options["dt_softplus"], None, None)
