from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.ops.backends import NpuOptions
from ssm_megatron.ops.backends.npu import FLOATS, require, torch_npu


@dataclass(frozen=True)
class Kernels:
    switches: NpuOptions

    def swiglu(self, pair: Tensor) -> Tensor:
        if self.switches.swiglu and pair.numel():  # an expert may get no token
            return _fused(pair)
        gate, value = pair.float().chunk(2, -1)  # Ascend documents no bfloat16 SiLU
        return (F.silu(gate) * value).to(pair.dtype)


def _fused(x: Tensor) -> Tensor:
    limits = {
        f"1 to 8 dimensions and some elements, not {list(x.shape)}": 1 <= x.dim() <= 8 and x.numel() > 0,
        f"float16, bfloat16 or float32, not {x.dtype}": x.dtype in FLOATS,
    }
    require("npu_swiglu", limits)
    return torch_npu().npu_swiglu(x.contiguous(), dim=-1)
