from ssm_megatron.mixers.hyena.module import Hyena
from ssm_megatron.mixers.hyena.settings import HyenaConfig

__all__ = ["Hyena", "HyenaConfig"]
