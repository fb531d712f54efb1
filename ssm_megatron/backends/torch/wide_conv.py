"""A wide filter as products with blocks of its Toeplitz matrix, which the channels of a group share."""

import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.backends.toeplitz import toeplitz_blocks

BLOCK = 64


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
