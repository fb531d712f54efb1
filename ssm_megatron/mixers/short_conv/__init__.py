from ssm_megatron.mixers.kind import LayerKind
from ssm_megatron.mixers.short_conv.module import ShortConv
from ssm_megatron.mixers.short_conv.settings import ShortConvConfig

KIND = LayerKind(
    name="short_conv",
    settings=ShortConvConfig,
    mixer=ShortConv,
    letter="L",
    description="The gated short convolutions, as in LFM2.",
)
