"""One table for each family. An export takes the first that fits, so the plainer ones come first."""

import importlib

from ssm_megatron.convert.family import Family

# Each is a file of this package that defines FAMILY. To add a family, add its name here.
_OF_TRANSFORMERS = (
    "mamba",
    "falcon_mamba",
    "mamba2",
    "nemotron_h",
    "bamba",
    "granitemoehybrid",
    "jamba",
    "falcon_h1",
    "lfm2",
    "lfm2_moe",
    "qwen3_next",
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "kimi_linear",
    "olmo_hybrid",
)
_NAMES = (*_OF_TRANSFORMERS, "mamba_ssm", "stripedhyena", "evo2")

FAMILIES: dict[str, Family] = {name: importlib.import_module(f"{__package__}.{name}").FAMILY for name in _NAMES}
