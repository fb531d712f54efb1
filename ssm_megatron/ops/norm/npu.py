"""The norm from `npu_rms_norm`, and its gate from `npu_swiglu`."""

import torch
from torch import Tensor

from ssm_megatron.ops.backends.npu import FLOATS, require, torch_npu
from ssm_megatron.ops.norm import torch as plain
from ssm_megatron.ops.norm.interface import NormOptions
from ssm_megatron.ops.swiglu import npu as gates


class Kernels(gates.Kernels):
    def gated_rms_norm(
        self, x: Tensor, weight: Tensor, z: Tensor | None, bias: Tensor | None, options: NormOptions
    ) -> Tensor:
        # A group that spans ranks needs their sum of squares, and the operator takes none.
        if not self.switches.rms_norm or options.sum_over_ranks is not None or not x.numel():
            return plain.gated_rms_norm(x, weight, z, bias, options)
        y = x
        if z is not None:  # float16 could not hold a gated value, nor its gradient, before the norm has scaled it
            dtype = x.dtype if x.dtype == z.dtype == torch.bfloat16 else torch.float32
            y, z = x.to(dtype), z.to(dtype)
            if not options.norm_before_gate:
                y = self.swiglu(torch.cat([z, y], -1))
        if options.width == len(weight):
            y = rms_norm(y, weight if weight.dtype == y.dtype else weight.float(), options.eps)
        else:
            unit = torch.ones(options.width, dtype=y.dtype, device=y.device)
            y = rms_norm(y.reshape(-1, options.width), unit, options.eps).view(x.shape) * weight
        if bias is not None:
            y = y + bias
        if z is not None and options.norm_before_gate:
            y = self.swiglu(torch.cat([z, y.to(z.dtype)], -1))
        return y.to(x.dtype)


def rms_norm(x: Tensor, gamma: Tensor, eps: float) -> Tensor:
    """Over the last dimension. With more dimensions in gamma it would normalise over all of them together."""
    limits = {
        f"2 to 8 dimensions and some elements, not {list(x.shape)}": 2 <= x.dim() <= 8 and x.numel() > 0,
        f"float16, bfloat16 or float32, not {x.dtype}": x.dtype in FLOATS,
        f"a gamma of {x.dtype} or float32, not {gamma.dtype}": gamma.dtype in (x.dtype, torch.float32),
        f"a gamma of {list(x.shape[-1:])}, not {list(gamma.shape)}": gamma.shape == x.shape[-1:],
    }
    require("npu_rms_norm", limits)
    return torch_npu().npu_rms_norm(x.contiguous(), gamma.contiguous(), epsilon=eps)[0]
