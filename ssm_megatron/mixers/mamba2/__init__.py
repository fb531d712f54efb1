from ssm_megatron.mixers.kind import LayerKind
from ssm_megatron.mixers.mamba2.module import Mamba2
from ssm_megatron.mixers.mamba2.settings import Mamba2Config

KIND = LayerKind(
    name="mamba2",
    settings=Mamba2Config,
    mixer=Mamba2,
    letter="M",
    description="The Mamba-2 layers.",
    speed_keys=("chunk_size",),
    training_keys=("dt_init_range", "A_init_range"),
    adjustable_keys=("dt_limit",),
)
