from ssm_megatron.mixers.gated_delta.module import GatedDelta
from ssm_megatron.mixers.gated_delta.settings import GatedDeltaConfig
from ssm_megatron.mixers.kind import LayerKind

KIND = LayerKind(
    name="gated_delta",
    settings=GatedDeltaConfig,
    mixer=GatedDelta,
    letter="G",  # Megatron's own for this layer
    description="The delta-rule layers: Gated DeltaNet, or with `decay: channel` Kimi Delta Attention.",
    speed_keys=("chunk_size",),
    training_keys=("dt_init_range", "A_init_range"),
)
