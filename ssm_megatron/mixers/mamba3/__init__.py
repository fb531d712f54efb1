from ssm_megatron.mixers.kind import LayerKind
from ssm_megatron.mixers.mamba3.module import Mamba3
from ssm_megatron.mixers.mamba3.settings import Mamba3Config

KIND = LayerKind(
    name="mamba3",
    settings=Mamba3Config,
    mixer=Mamba3,
    letter="T",  # for trapezoid; no version of Megatron has taken it
    description="The Mamba-3 layers.",
    speed_keys=("chunk_size",),
    training_keys=("dt_init_range",),
    adjustable_keys=("A_floor",),
)
