from ssm_megatron.mixers.mamba1.module import Mamba1
from ssm_megatron.mixers.mamba1.settings import Mamba1Config

__all__ = ["Mamba1", "Mamba1Config"]
