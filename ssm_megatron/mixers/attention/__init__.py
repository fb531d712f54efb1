"""Attention layers. `ssm_megatron.mcore` builds them from Megatron's modules, around the core that is here."""

from ssm_megatron.mixers.attention.settings import AttentionConfig
from ssm_megatron.mixers.kind import LayerKind

KIND = LayerKind(
    name="attention",
    settings=AttentionConfig,
    letter="*",
    description="The attention layers.",
    adjustable_keys=("rope_base", "rope_interpolation", "rope_rounding", "window"),
)
