"""A long filter as matrix products, unless the switch `fft` is on."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ssm_megatron.ops.backends import NpuOptions
from ssm_megatron.ops.conv.toeplitz import BLOCK, convolve_in_blocks
from ssm_megatron.ops.long_conv.torch import FftOptions, convolve_tokens

_BLOCK_ELEMENTS = 2**26


@dataclass(frozen=True)
class Kernels:
    switches: NpuOptions

    def convolve_tokens(self, x: Tensor, taps: Tensor, options: FftOptions) -> Tensor:
        if options.convolve is None and not self.switches.fft:
            options = FftOptions(_in_blocks, torch.float32, pads_taps=False)
        return convolve_tokens(x, taps, options)


def _in_blocks(x: Tensor, taps: Tensor) -> Tensor:
    """x [B,C,L] and taps [C,W], the current token's first, with no FFT. The work grows as L times W."""

    def convolve(x: Tensor, taps: Tensor) -> Tensor:
        stream = F.pad(x.to(taps.dtype), (taps.shape[1] - 1, 0)).mT
        return convolve_in_blocks(stream, taps.flip(1)).mT

    # A filter's blocks are BLOCK times its size, so only some channels' exist at once, and backward remakes them.
    step = max(1, _BLOCK_ELEMENTS // (BLOCK * taps.shape[1]))
    parts = zip(x.split(step, 1), taps.split(step), strict=True)
    return torch.cat([checkpoint(convolve, *part, use_reentrant=False, preserve_rng_state=False) for part in parts], 1)
