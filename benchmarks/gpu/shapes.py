"""The models whose shapes are measured. A test holds them to the recipes."""

from dataclasses import dataclass
from typing import Any

from ssm_megatron.mixers import (
    AttentionConfig,
    GatedDeltaConfig,
    HyenaConfig,
    Mamba1Config,
    Mamba2Config,
    Mamba3Config,
    MediumFilter,
    MlpConfig,
    ModalFilter,
    ShortFilter,
)


@dataclass(frozen=True)
class Shape:
    name: str
    recipe: str  # empty if there is none
    hidden_size: int
    vocab_size: int
    layers: tuple[Any, ...]  # the first few, which one 80 GB GPU can train
    depth: int  # of the whole model

    def layer_settings(self) -> tuple[Any, ...]:
        return self.layers


_HYENA = HyenaConfig(
    filter=("short", "medium", "modal"),
    interleave=1,
    conv_bias=False,
    out_proj_bias=True,
    short=ShortFilter(groups=256, skip=False),
    medium=MediumFilter(groups=256),
)
_BILINEAR = MlpConfig(size=11264, activation="bilinear")
_GROUPED, _SQUARED = Mamba2Config(groups=8), MlpConfig(size=21504, activation="relu2")

MAMBA1 = Shape("Mamba 2.8B", "mamba-2.8b", 2560, 50280, (Mamba1Config(),) * 16, 64)
MAMBA2 = Shape("Mamba-2 2.7B", "mamba2-2.7b", 2560, 50288, (Mamba2Config(),) * 16, 64)
MAMBA3 = Shape("80 heads", "", 2560, 50288, (Mamba3Config(),) * 16, 64)  # the width of Mamba-2 2.7B
NEMOTRON = Shape(
    "Nemotron-H 8B",
    "nemotron-h-8b",
    4096,
    131072,
    (*(_GROUPED, _SQUARED) * 3, _GROUPED, AttentionConfig(heads=32, kv_heads=8), _SQUARED),
    52,
)
EVO2 = Shape(
    "Evo 2 7B",
    "evo2-7b",
    4096,
    512,
    (
        *(_HYENA.for_layer(0), MlpConfig(size=11264, activation="geglu")),
        *(_HYENA.for_layer(1), _BILINEAR),
        *(_HYENA.for_layer(2), _BILINEAR),
        *(AttentionConfig(heads=32, rope_fraction=1, out_bias=True), _BILINEAR),
    ),
    64,
)
# The delta-rule layers alone.
QWEN3_NEXT = Shape("Qwen3-Next", "", 2048, 151936, (GatedDeltaConfig(value_heads=32),), 36)
KIMI_LINEAR = Shape("Kimi Linear", "", 2304, 163840, (GatedDeltaConfig(key_heads=32, decay="channel"),), 20)

TOY_DELTA = Shape(
    "toy delta rule", "", 16, 256, (GatedDeltaConfig(key_heads=1, key_head_dim=16, value_head_dim=16),), 2
)
TOY_MAMBA1 = Shape("toy Mamba", "", 8, 256, (Mamba1Config(state_size=4),), 2)
TOY_MAMBA2 = Shape("toy Mamba-2", "", 16, 256, (Mamba2Config(state_size=16, head_dim=16),), 2)
TOY_RECIPE = Shape("tiny-mamba2", "tiny-mamba2", 128, 256, (Mamba2Config(state_size=32, head_dim=32),), 2)
TOY_MAMBA3 = Shape("toy Mamba-3", "", 16, 256, (Mamba3Config(state_size=32, head_dim=32),), 2)
TOY_HYBRID = Shape(
    "toy hybrid",
    "",
    32,
    256,
    (
        HyenaConfig(modal=ModalFilter(modes=4), short=ShortFilter(groups=2), medium=MediumFilter(groups=2, taps=20)),
        MlpConfig(activation="geglu"),
        AttentionConfig(heads=2, kv_heads=1, rope_fraction=1),
        MlpConfig(activation="relu2"),
    ),
    4,
)
