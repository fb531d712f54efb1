from ssm_megatron.ops.backends.triton import ASCEND

__all__ = ["ASCEND"]
