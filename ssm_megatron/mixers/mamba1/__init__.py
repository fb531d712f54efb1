from ssm_megatron.mixers.kind import LayerKind
from ssm_megatron.mixers.mamba1.module import Mamba1
from ssm_megatron.mixers.mamba1.settings import Mamba1Config

KIND = LayerKind(
    name="mamba1",
    settings=Mamba1Config,
    mixer=Mamba1,
    letter="S",  # which no version of Megatron has taken
    description="The Mamba-1 layers.",
    training_keys=("dt_init_range",),
    adjustable_keys=("dt_limit",),
)
