"""Elementwise parts: a scan's step sizes, the decays that they add up to, and a gate's gradient."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.ops.backends.interface import ScanOptions


def step_sizes(dt: Tensor, dt_bias: Tensor | None, options: ScanOptions, dtype: torch.dtype) -> Tensor:
    """Like `dt`, with which `dt_bias` broadcasts."""
    steps = _biased(dt, dt_bias, dtype)
    steps = F.softplus(steps, threshold=40) if options.dt_softplus else steps
    return steps.clamp(*options.dt_limit) if options.dt_limit else steps


def step_slopes(dt: Tensor, dt_bias: Tensor | None, options: ScanOptions, dtype: torch.dtype) -> Tensor:
    """The derivative of `step_sizes` with respect to `dt`."""
    steps = _biased(dt, dt_bias, dtype)
    slopes = torch.sigmoid(steps) if options.dt_softplus else torch.ones_like(steps)
    if options.dt_limit:
        steps = F.softplus(steps, threshold=40) if options.dt_softplus else steps
        slopes *= steps.clamp(*options.dt_limit) == steps
    return slopes


def _biased(dt: Tensor, dt_bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return dt.to(dtype) if dt_bias is None else dt.to(dtype) + dt_bias


def exponential(device: torch.device) -> tuple[float, Callable[[Tensor], Tensor]]:
    """A scale and an in-place function, such that `function(scale * x)` is `exp(x)`.

    On a CPU, torch's `exp` takes twice as long as its `exp2`, and over seven times as long where results underflow.
    """
    return (math.log2(math.e), Tensor.exp2_) if device.type == "cpu" else (1.0, Tensor.exp_)


class Decays:
    """The decay between any two tokens of a chunk, from each token's log decay [...,Q].

    A difference of running sums would lose the small steps that follow a huge one. So each term is split
    into sixteenths, whose sums are exact, and a remainder. The remainders' sums are small enough to be
    exponentiated apart: the decay from token j to token i is `into[i] * between[i,j] / into[j]`.
    """

    LONGEST = 256  # keeps those sums exact and small

    def __init__(self, log_decay: Tensor) -> None:
        scale, self._exp_ = exponential(log_decay.device)
        log_decay = log_decay.clamp(min=-1024).mul_(scale)  # below that, every float's decay is zero
        coarse = torch.round(log_decay * 16) / 16
        self._coarse, fine = coarse.cumsum(-1), (log_decay - coarse).cumsum(-1)
        self.from_start = self._exp_(self._coarse + fine)
        self.to_end = self._exp_((self._coarse[..., -1:] - self._coarse) + (fine[..., -1:] - fine))
        self.total, self.into = self.from_start[..., -1:], self._exp_(fine)
        self.causal = fine.new_ones(fine.shape[-1], fine.shape[-1]).tril_()

    def between(self, chunks: slice) -> Tensor:
        """[...,i,j]. It is 1 where j > i, for the caller to mask."""
        coarse = self._coarse[chunks]
        return self._exp_((coarse[..., :, None] - coarse[..., None, :]).mul_(self.causal))


def silu_backward(gradient: Tensor, z: Tensor) -> Tensor:
    """`gradient * silu'(z)` in one pass."""
    return torch.ops.aten.silu_backward(gradient, z)
