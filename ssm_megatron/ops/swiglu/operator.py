from torch import Tensor

from ssm_megatron.ops.backends import Backend
from ssm_megatron.ops.dispatch import Operator

SWIGLU = Operator("swiglu", __package__, ("torch", "npu"))


def swiglu(pair: Tensor, backend: str | Backend = "auto") -> Tensor:
    """[...,2C] to silu(first half) * second half."""
    return SWIGLU.select(backend, pair).swiglu(pair)
