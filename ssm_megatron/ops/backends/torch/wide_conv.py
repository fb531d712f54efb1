"""A wide filter as products with blocks of its Toeplitz matrix, which the channels of a group share."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ssm_megatron.ops.backends.toeplitz import toeplitz_blocks

BLOCK = 64
_BLOCK_ELEMENTS = 2**26


def convolve_in_blocks(stream: Tensor, weight: Tensor) -> Tensor:
    """stream [R,W-1+L,C] and weight [G,W] to [R,L,C]. Differentiable."""
    (rows, length, channels), (groups, taps) = stream.shape, weight.shape
    matrices = toeplitz_blocks(weight, BLOCK)
    reach, count = matrices.shape[1], -(-(length - taps + 1) // BLOCK)
    padded = F.pad(stream.permute(2, 0, 1), (0, (count + reach - 1) * BLOCK - length))
    # All of a group's blocks form one tall matrix, so that each shift is a view. Rows' seams are dropped below.
    blocks = F.pad(padded.reshape(groups, -1, BLOCK), (0, 0, 0, reach - 1))
    tall = blocks.shape[1] - reach + 1
    total = blocks[:, :tall] @ matrices[:, 0]
    for shift in range(1, reach):
        total = total.baddbmm(blocks[:, shift : shift + tall], matrices[:, shift])
    return total.view(channels, rows, padded.shape[2])[..., : length - taps + 1].permute(1, 2, 0)


def convolve_long(x: Tensor, taps: Tensor) -> Tensor:
    """x [B,C,L] and taps [C,W], the current token's first, with no FFT. The work grows as L times W."""

    def convolve(x: Tensor, taps: Tensor) -> Tensor:
        stream = F.pad(x.to(taps.dtype), (taps.shape[1] - 1, 0)).mT
        return convolve_in_blocks(stream, taps.flip(1)).mT

    # A filter's blocks are BLOCK times its size, so only some channels' exist at once, and backward remakes them.
    step = max(1, _BLOCK_ELEMENTS // (BLOCK * taps.shape[1]))
    parts = zip(x.split(step, 1), taps.split(step), strict=True)
    return torch.cat([checkpoint(convolve, *part, use_reentrant=False, preserve_rng_state=False) for part in parts], 1)
