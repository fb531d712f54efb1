"""What the convolution's kernels take.

Each backend's `causal_conv(x, weight, bias)` returns a `Conv` for that filter, and the three as it takes them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ssm_megatron.ops.backends.interface import Gradients
from ssm_megatron.ops.backends.splitting import Destination
from ssm_megatron.parallel.segments import Segments


class ConvInputs(NamedTuple):
    """`weight` is [G,W]. `entering` is [S,W-1,C], contiguous, and None for zeros or if W = 1."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    entering: Tensor | None = None


class Conv(NamedTuple):
    """A convolution, run outside autograd. Forward keeps nothing, so it may run before the entering state is known."""

    forward: Callable[[ConvInputs, bool, Segments], Tensor]  # (inputs, silu, segments) to y
    # Those, dy and where dx may go, to each input's gradient.
    backward: Callable[[ConvInputs, bool, Segments, Tensor, Destination | None], tuple[Any, ...]]


def recomputed(forward: Callable[[ConvInputs, bool, Segments], Tensor]) -> Conv:
    """Of a differentiable function, which backward runs again."""

    def backward(
        inputs: ConvInputs, silu: bool, segments: Segments, dy: Tensor, dx_out: Destination | None
    ) -> Gradients:
        leaves = [t if t is None else t.detach().requires_grad_() for t in inputs]
        with torch.enable_grad():
            y = forward(ConvInputs._make(leaves), silu, segments)
        gradients = iter(torch.autograd.grad(y, [t for t in leaves if t is not None], dy))
        return tuple(t if t is None else next(gradients) for t in leaves)

    return Conv(forward, backward)
