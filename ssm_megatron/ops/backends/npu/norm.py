"""Norms and gates from `npu_rms_norm` and `npu_swiglu`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.ops import dispatch
from ssm_megatron.ops.backends.interface import NormOptions
from ssm_megatron.ops.backends.npu import fused
from ssm_megatron.ops.backends.torch import norm as plain


def swiglu(pair: Tensor) -> Tensor:
    """[...,2C] to silu(first half) * second half."""
    if dispatch.NPU.swiglu and pair.numel():  # an expert may get no token
        return fused.swiglu(pair)
    gate, value = pair.float().chunk(2, -1)  # Ascend documents no bfloat16 SiLU
    return (F.silu(gate) * value).to(pair.dtype)


def gated_rms_norm(x: Tensor, weight: Tensor, z: Tensor | None, bias: Tensor | None, options: NormOptions) -> Tensor:
    # A group that spans ranks needs their sum of squares, and the operator takes none.
    if not dispatch.NPU.rms_norm or options.sum_over_ranks is not None or not x.numel():
        return plain.gated_rms_norm(x, weight, z, bias, options)
    y = x
    if z is not None:  # float16 could not hold a gated value, nor its gradient, before the norm has scaled it
        dtype = x.dtype if x.dtype == z.dtype == torch.bfloat16 else torch.float32
        y, z = x.to(dtype), z.to(dtype)
        if not options.norm_before_gate:
            y = swiglu(torch.cat([z, y], -1))
    if options.width == len(weight):
        y = fused.rms_norm(y, weight if weight.dtype == y.dtype else weight.float(), options.eps)
    else:
        unit = torch.ones(options.width, dtype=y.dtype, device=y.device)
        y = fused.rms_norm(y.reshape(-1, options.width), unit, options.eps).view(x.shape) * weight
    if bias is not None:
        y = y + bias
    if z is not None and options.norm_before_gate:
        y = swiglu(torch.cat([z, y.to(z.dtype)], -1))
    return y.to(x.dtype)
