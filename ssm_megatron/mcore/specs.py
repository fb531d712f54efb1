"""The module spec of a stack of our mixers."""

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.ssm.mamba_block import MambaStackSubmodules
from megatron.core.ssm.mamba_layer import MambaLayerSubmodules
from megatron.core.ssm.mamba_mixer import MambaMixerSubmodules
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.spec_utils import ModuleSpec

from ssm_megatron.mcore.layers import Layer, RMSNorm, Stack
from ssm_megatron.mcore.mixer import MegatronMamba2
from ssm_megatron.mixers.mamba2_config import Mamba2Config
from ssm_megatron.parallel.layouts import LayoutName


def stack_spec(
    *, mamba2: Mamba2Config, backend: str = "auto", context_layout: LayoutName | None = None, seed: int = 0
) -> ModuleSpec:
    """For `MambaModel(mamba_stack_spec=...)`. A `context_layout` of None is Megatron's own way of dealing tokens."""
    mixer = ModuleSpec(
        module=MegatronMamba2,
        params={"settings": mamba2, "backend": backend, "context_layout": context_layout, "seed": seed},
        submodules=MambaMixerSubmodules(in_proj=ColumnParallelLinear, out_proj=RowParallelLinear),
    )
    layer = MambaLayerSubmodules(
        norm=ModuleSpec(module=RMSNorm, params={"backend": backend}),
        mixer=mixer,
        mamba_bda=get_bias_dropout_add,
        # Stock specs fuse the norm into the projection, so that is where checkpoints keep its weight.
        sharded_state_dict_keys_map={"norm.weight": "mixer.in_proj.layer_norm_weight"},
    )
    submodules = MambaStackSubmodules(mamba_layer=ModuleSpec(module=Layer, submodules=layer))
    return ModuleSpec(module=Stack, params={"backend": backend}, submodules=submodules)
