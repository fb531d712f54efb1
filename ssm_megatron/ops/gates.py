import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.ops import dispatch


def swiglu(pair: Tensor, backend: str = "auto") -> Tensor:
    """[...,2C] to silu(first half) * second half."""
    if npu := dispatch.ascend(backend, "swiglu", pair):
        return npu.swiglu(pair)
    gate, value = pair.chunk(2, -1)
    return F.silu(gate) * value
