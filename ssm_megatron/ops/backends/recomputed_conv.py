"""Makes a `Conv` of a differentiable function. Backward runs it again."""

from collections.abc import Callable

import torch
from torch import Tensor

from ssm_megatron.ops.backends.interface import Conv, ConvInputs, Gradients
from ssm_megatron.parallel.segments import Segments


def recomputed(forward: Callable[[ConvInputs, bool, Segments], Tensor]) -> Conv:
    def backward(inputs: ConvInputs, silu: bool, segments: Segments, dy: Tensor) -> Gradients:
        leaves = [t if t is None else t.detach().requires_grad_() for t in inputs]
        with torch.enable_grad():
            y = forward(ConvInputs._make(leaves), silu, segments)
        gradients = iter(torch.autograd.grad(y, [t for t in leaves if t is not None], dy))
        return tuple(t if t is None else next(gradients) for t in leaves)

    return Conv(forward, backward)
