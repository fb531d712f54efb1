"""A side-by-side block in the place of a stock layer's mixer or attention."""

import dataclasses
from typing import Any

from megatron.core.extensions import transformer_engine as engine
from megatron.core.ssm.mamba_mixer import MambaMixerSubmodules
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import TransformerConfig

from ssm_megatron.mcore.graft.mixer import GraftedMixer
from ssm_megatron.mcore.graft.stand_ins import NormColumnParallelLinear
from ssm_megatron.mcore.options import StackOptions
from ssm_megatron.mcore.side_by_side import SideBySide


def grafted_side_by_side(
    config: TransformerConfig, submodules: MambaMixerSubmodules, *, options: StackOptions, **arguments: Any
) -> SideBySide:
    """The spec's first projection tells whose linears the model uses, and whether the layer has a norm of its own."""
    column = getattr(submodules.in_proj, "module", submodules.in_proj)
    local = (ColumnParallelLinear, NormColumnParallelLinear)
    if column not in (*local, engine.TEColumnParallelLinear, engine.TELayerNormColumnParallelLinear):
        raise ValueError(f"side_by_side needs Megatron's or Transformer Engine's linears, and the spec has {column}")
    options = dataclasses.replace(options, transformer_engine=column not in local)
    owns_norm = column in (NormColumnParallelLinear, engine.TELayerNormColumnParallelLinear)
    return SideBySide(config, options=options, adapter=GraftedMixer, owns_norm=owns_norm, **arguments)
