"""Tables of a modal filter `taps[t] = Re(sum(residues * exp(t * log_poles)))`, all differentiable.

M is the size of one channel's state: N if the poles are real, and 2N if complex.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.parallel.transitions import Decay, Rate


class ModalInputs(NamedTuple):
    """Poles and residues are [G,N,1] if real and [G,N,2] if complex. A state is [S,C,N] or [S,C,2N] to match."""

    x: Tensor
    log_poles: Tensor
    residues: Tensor
    D: Tensor | None


class Modes:
    def __init__(self, log_poles: Tensor, residues: Tensor) -> None:
        """Both are [G,N,1] if real, or [G,N,2] if complex."""
        self.rate = Rate.of_poles(log_poles)
        self.groups, parts = len(log_poles), log_poles.shape[-1]
        self.unit = F.pad(torch.ones_like(log_poles[..., :1]), (0, parts - 1)).flatten(1)
        self.readout = torch.cat([residues[..., :1], -residues[..., 1:]], -1).flatten(1)

    def ages(self, start: int, stop: int, step: int = 1) -> Tensor:
        return torch.arange(start, stop, step, dtype=self.unit.dtype, device=self.unit.device)

    def decay(self, ages: Tensor, transposed: bool = False) -> Decay:
        """[T,G,1,M], for states [T,G,channels,M]."""
        rate = self.rate.transposed() if transposed else self.rate
        return rate.map(lambda values: values[:, None]).over(ages[:, None, None, None])

    def written(self, ages: Tensor) -> Tensor:
        """[T,G,M]: what an input of 1 has become in the state."""
        return self.decay(ages).times(self.unit[:, None])[:, :, 0]

    def read(self, ages: Tensor) -> Tensor:
        """[T,G,M]: its product with a state is the output that many tokens later."""
        return self.decay(ages, transposed=True).times(self.readout[:, None])[:, :, 0]

    def taps(self, length: int) -> Tensor:
        """[G,length], the current token's first. Splitting each age in two spares a [length,G,M] table."""
        side = math.isqrt(length) + 1
        coarse, fine = self.read(self.ages(0, length, side)), self.written(self.ages(0, side))
        return torch.einsum("agm,bgm->gab", coarse, fine).flatten(1)[:, :length]

    def of_chunk(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """How a chunk's tokens write its leaving state and read its entering one, each [G,size,M], and its taps.

        Splitting each age in two takes exponentials and sines of only 2 sqrt(size) ages.
        """
        side = math.isqrt(size - 1) + 1
        coarse, fine = self.ages(0, size, side), self.ages(0, side)
        decay, written = self._by_group(coarse.flip(0)), self.written(fine.flip(0)).transpose(0, 1).contiguous()
        write = decay.times(written[:, None]).flatten(1, 2)[:, -size:]
        first_reads = self.read(fine + 1).transpose(0, 1).contiguous()
        read = self._by_group(coarse, transposed=True).times(first_reads[:, None]).flatten(1, 2)[:, :size]
        return write, read, (self.readout[:, None] @ write.mT)[:, 0].flip(1)

    def _by_group(self, ages: Tensor, transposed: bool = False) -> Decay:
        """[G,T,1,M]."""
        rate = self.rate.transposed() if transposed else self.rate
        return rate.map(lambda values: values[:, None, None]).over(ages[:, None, None])
