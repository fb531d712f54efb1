"""The step sizes of a selective scan, and the decays that they add up to."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.backends.interface import ScanOptions


def step_sizes(dt: Tensor, dt_bias: Tensor | None, options: ScanOptions, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The steps [B,L,H], and their derivative with respect to `dt`."""
    steps = dt.to(dtype) if dt_bias is None else dt.to(dtype) + dt_bias
    slope = torch.sigmoid(steps) if options.dt_softplus else torch.ones_like(steps)
    if options.dt_softplus:
        steps = F.softplus(steps, threshold=40)
    if options.dt_limit:
        limited = steps.clamp(*options.dt_limit)
        steps, slope = limited, slope * (limited == steps)
    return steps, slope


class Decays:
    """The decay between any two tokens of a chunk, from each token's log decay [...,Q].

    A difference of running sums would lose the small steps that follow a huge one. So each term is split
    into sixteenths, whose sums are exact, and a small remainder. Below -1024 every float's decay is zero.
    """

    def __init__(self, log_decay: Tensor) -> None:
        log_decay = log_decay.clamp(min=-1024)
        coarse = torch.round(log_decay * 16) / 16
        self.coarse, self.fine = coarse.cumsum(-1), (log_decay - coarse).cumsum(-1)
        self.from_start = torch.exp(self.coarse + self.fine)
        self.to_end = torch.exp((self.coarse[..., -1:] - self.coarse) + (self.fine[..., -1:] - self.fine))
        self.total = self.from_start[..., -1:]

    def between(self, chunks: slice) -> Tensor:
        """[...,j,i]: the decay from token j to token i. It is 1 where j > i, for the caller to mask."""
        coarse, fine = self.coarse[chunks], self.fine[chunks]
        exponent = coarse[..., None, :] - coarse[..., :, None]
        return exponent.add_(fine[..., None, :]).sub_(fine[..., :, None]).triu_().exp_()
