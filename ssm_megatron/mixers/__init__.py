"""Token mixers as plain torch modules. `ssm_megatron.mcore` puts them in Megatron's layers."""

from ssm_megatron.mixers.mamba2 import Mamba2
from ssm_megatron.mixers.mamba2_config import Mamba2Config

__all__ = ["Mamba2", "Mamba2Config"]
