"""The definition, differentiated by autograd."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.ops.backends.interface import compute_dtype
from ssm_megatron.ops.norm.interface import NormOptions


def gated_rms_norm(x: Tensor, weight: Tensor, z: Tensor | None, bias: Tensor | None, options: NormOptions) -> Tensor:
    dtype = compute_dtype(x, weight, z, bias)
    y = x.to(dtype)
    if z is not None and not options.norm_before_gate:
        y = y * F.silu(z.to(dtype))
    groups = y.unflatten(-1, (-1, options.width))
    squares = groups.square().sum(-1, keepdim=True)
    if options.sum_over_ranks:
        squares = options.sum_over_ranks(squares)
    y = (groups * torch.rsqrt(squares / options.group_size + options.eps)).flatten(-2) * weight.to(dtype)
    if bias is not None:
        y = y + bias.to(dtype)
    if z is not None and options.norm_before_gate:
        y = y * F.silu(z.to(dtype))
    return y.to(x.dtype)
