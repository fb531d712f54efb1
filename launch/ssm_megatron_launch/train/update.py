"""The optimizer's step in two halves, so that the one wait for the device comes between them.

Megatron's own `step` waits for the norm, and in fp16 for its overflow flag too. It also looks for gradients that are
not finite only in fp16. Here the norm is that flag, in any precision.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ssm_megatron import platforms
from ssm_megatron.mcore import versions
from ssm_megatron.mcore.muon import ShardedMuon


class Update:
    """Of Megatron's chain of distributed optimizers, after a step's backward passes."""

    def __init__(self, optimizer: Any, muon: ShardedMuon | None = None) -> None:
        self._optimizer, self._muon = optimizer, muon
        self._parts = [part for part in optimizer.chained_optimizers if not part.is_stub_optimizer]
        for part in self._parts:
            part._copy_model_grads_to_main_grads()

    @torch.no_grad()
    def squared_norm(self, device: torch.device) -> Tensor:
        """This rank's term of it, still under the loss scale. Over all ranks, each gradient counts once."""
        gradients = [gradient for part in self._parts for gradient in versions.gradients_for_norm(part)]
        if not gradients:
            return torch.zeros((), device=device)
        norm = platforms.of(device).norm(gradients)
        return norm * norm

    @torch.no_grad()
    def apply(self, squared_norm: float, loss_scale: float, clip_norm: float) -> float | None:
        """Returns the gradient's norm. If that is not finite it returns None, and changes only the loss scale."""
        norm = math.sqrt(squared_norm) / loss_scale
        for part in self._optimizer.chained_optimizers:
            if part.grad_scaler is not None:
                part.grad_scaler.update(not math.isfinite(norm))
        if not math.isfinite(norm):
            return None
        factor = min(1.0, clip_norm / (norm + 1e-6)) / loss_scale  # the scale is a power of two, and rounds nothing
        gradients = [shard.grad for part in self._parts for shard in part.get_parameters()]
        if gradients and factor != 1:
            torch._foreach_mul_(gradients, factor)
        if self._muon is not None:
            self._muon.step()
        self._optimizer.step_with_ready_grads()
        return norm
