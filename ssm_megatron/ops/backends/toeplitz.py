import torch.nn.functional as F
from torch import Tensor


def toeplitz_blocks(weight: Tensor, size: int) -> Tensor:
    """weight [G,W] to [G,blocks,size,size]. Differentiable.

    A block of outputs reads the inputs from W-1 before its start. Entry [b,j,i] is the tap with which input j
    of the b-th block of those meets output i.
    """
    taps = weight.shape[1]
    blocks = -(-(taps - 1) // size) + 1
    padded = F.pad(weight, (size - 1, blocks * size - taps))
    return padded.unfold(1, size, 1).flip(2).unflatten(1, (blocks, size))
