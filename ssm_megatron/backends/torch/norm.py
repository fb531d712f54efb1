from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ssm_megatron.backends.interface import Gradients, NormOptions, compute_dtype
from ssm_megatron.backends.torch.gate import silu_backward


def gated_rms_norm(x: Tensor, weight: Tensor, z: Tensor | None, bias: Tensor | None, options: NormOptions) -> Tensor:
    return _GatedRmsNorm.apply(x, weight, z, bias, options)


def _group_mean(values: Tensor, options: NormOptions) -> Tensor:
    """[tokens,C] to [tokens,groups,1]."""
    sums = values.unflatten(-1, (-1, options.width)).sum(-1, keepdim=True)
    return (options.sum_over_ranks(sums) if options.sum_over_ranks else sums) / options.group_size


def _scale_groups(values: Tensor, factors: Tensor) -> Tensor:
    return (values.unflatten(-1, (factors.shape[1], -1)) * factors).flatten(-2)


class _GatedRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, z: Tensor | None, bias: Tensor | None, options: NormOptions
    ) -> Tensor:
        dtype = compute_dtype(x, weight, z, bias)
        y = x.to(dtype)
        if z is not None and not options.norm_before_gate:
            y = F.silu(z.to(dtype)).mul_(y)
        inverse_rms = torch.rsqrt(_group_mean(y * y, options) + options.eps)
        y = _scale_groups(y, inverse_rms).mul_(weight)
        if bias is not None:
            y += bias
        if z is not None and options.norm_before_gate:
            y *= F.silu(z.to(dtype))
        ctx.save_for_backward(x, weight, z, bias, inverse_rms)
        ctx.options = options
        return y.to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        x, weight, z, bias, inverse_rms = ctx.saved_tensors
        x, weight, dy = (t.to(inverse_rms.dtype) for t in (x, weight, dy))
        z = None if z is None else z.to(inverse_rms.dtype)
        gate = None if z is None or ctx.options.norm_before_gate else F.silu(z)
        normed = _scale_groups(x if gate is None else x * gate, inverse_rms)

        dz = None
        if z is not None and gate is None:
            ungated = normed * weight if bias is None else torch.addcmul(bias, normed, weight)
            dz = silu_backward(ungated.mul_(dy), z)
            dy = dy * F.silu(z)
        aligned = dy * normed
        d_weight = aligned.sum(0)
        along_normed = _scale_groups(normed, -_group_mean(aligned.mul_(weight), ctx.options))
        dx = _scale_groups(along_normed.addcmul_(dy, weight), inverse_rms)
        if z is not None and gate is not None:
            dz = silu_backward(dx * x, z)
            dx *= gate
        return dx, d_weight, dz, None if bias is None else dy.sum(0), None
