from torch import Tensor

from ssm_megatron.ops.backends import Backend
from ssm_megatron.ops.compiling import compilable
from ssm_megatron.ops.dispatch import Operator

SWIGLU = Operator("swiglu", __package__, ("torch", "npu"))


@compilable(like_output=lambda pair, **others: pair[..., : pair.shape[-1] // 2])
def swiglu(pair: Tensor, backend: str | Backend = "auto") -> Tensor:
    """[...,2C] to silu(first half) * second half."""
    if pair.dim() == 0 or pair.shape[-1] % 2:
        raise ValueError(f"swiglu: pair must be [...,2C], with an even last dimension, not {list(pair.shape)}")
    return SWIGLU.select(backend, pair).swiglu(pair)
