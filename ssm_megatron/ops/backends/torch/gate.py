import torch
from torch import Tensor


def silu_backward(gradient: Tensor, z: Tensor) -> Tensor:
    """`gradient * silu'(z)` in one pass."""
    return torch.ops.aten.silu_backward(gradient, z)
