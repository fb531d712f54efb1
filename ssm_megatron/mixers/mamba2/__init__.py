from ssm_megatron.mixers.mamba2.module import Mamba2
from ssm_megatron.mixers.mamba2.settings import Mamba2Config

__all__ = ["Mamba2", "Mamba2Config"]
