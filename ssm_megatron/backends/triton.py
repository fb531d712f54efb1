from ssm_megatron.ops.backends.triton.platform import ASCEND

__all__ = ["ASCEND"]
