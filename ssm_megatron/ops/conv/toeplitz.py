"""A wide filter as products with blocks of its Toeplitz matrix, which the channels of a group share."""

import torch.nn.functional as F
from torch import Tensor

BLOCK = 64


def convolve_in_blocks(stream: Tensor, weight: Tensor) -> Tensor:
    """stream [R,W-1+L,C] and weight [G,W] to [R,L,C]. Differentiable."""
    (rows, length, channels), (groups, taps) = stream.shape, weight.shape
    matrices = _toeplitz_blocks(weight, BLOCK)
    reach, count = matrices.shape[1], -(-(length - taps + 1) // BLOCK)
    padded = F.pad(stream.permute(2, 0, 1), (0, (count + reach - 1) * BLOCK - length))
    # All of a group's blocks form one tall matrix, so that each shift is a view. Rows' seams are dropped below.
    blocks = F.pad(padded.reshape(groups, -1, BLOCK), (0, 0, 0, reach - 1))
    tall = blocks.shape[1] - reach + 1
    total = blocks[:, :tall] @ matrices[:, 0]
    for shift in range(1, reach):
        total = total.baddbmm(blocks[:, shift : shift + tall], matrices[:, shift])
    return total.view(channels, rows, padded.shape[2])[..., : length - taps + 1].permute(1, 2, 0)


def _toeplitz_blocks(weight: Tensor, size: int) -> Tensor:
    """weight [G,W] to [G,blocks,size,size]. Differentiable.

    A block of outputs reads the inputs from W-1 before its start. Entry [b,j,i] is the tap with which input j
    of the b-th block of those meets output i.
    """
    taps = weight.shape[1]
    blocks = -(-(taps - 1) // size) + 1
    padded = F.pad(weight, (size - 1, blocks * size - taps))
    return padded.unfold(1, size, 1).flip(2).unflatten(1, (blocks, size))
