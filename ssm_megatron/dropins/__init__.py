"""The interfaces of the `causal_conv1d` and `mamba_ssm` packages, served by `ssm_megatron.ops`.

`MODULES` maps each of their module names to its attributes. Importing this installs nothing.
"""

from typing import Any

from ssm_megatron.dropins import (
    attention,
    blocks,
    conv,
    generation,
    inference,
    inner,
    mamba,
    model,
    norm,
    pretrained,
    references,
    residual_norm,
    selective,
    ssd,
)

__all__ = ["MODULES"]


def _by_name(*members: Any) -> dict[str, Any]:
    return {member.__name__: member for member in members}


_CONVOLUTIONS = _by_name(conv.causal_conv1d_fn, conv.causal_conv1d_update)
_SCANS = _by_name(selective.selective_scan_fn, inner.mamba_inner_fn)
_SSD = _by_name(ssd.mamba_chunk_scan_combined, ssd.mamba_split_conv1d_scan_combined)
_STEP = _by_name(selective.selective_state_update)
_NORMS = _by_name(residual_norm.RMSNorm, residual_norm.layer_norm_fn, residual_norm.rms_norm_fn)
_LAYER_NORM = _NORMS | _by_name(residual_norm.layer_norm_linear_fn, references.layer_norm_ref, references.rms_norm_ref)
_MIXERS = _by_name(mamba.Mamba, mamba.Mamba2)
_FILES = _by_name(pretrained.load_config_hf, pretrained.load_state_dict_hf)

# A module also has what the original imports from the others, since callers take it from there too.
MODULES: dict[str, dict[str, Any]] = {
    "causal_conv1d": {"__version__": "1.7.0", **_CONVOLUTIONS},
    "causal_conv1d.causal_conv1d_interface": _CONVOLUTIONS
    | _by_name(references.causal_conv1d_ref, references.causal_conv1d_update_ref),
    "causal_conv1d.causal_conv1d_varlen": _by_name(
        conv.causal_conv1d_varlen_states, references.causal_conv1d_varlen_states_ref
    ),
    "causal_conv1d.cpp_functions": _by_name(
        conv.causal_conv1d_fwd_function, conv.causal_conv1d_bwd_function, conv.causal_conv1d_update_function
    ),
    "mamba_ssm": {"__version__": "2.3.2.post1", **_SCANS, **_MIXERS, **_by_name(model.MambaLMHeadModel)},
    "mamba_ssm.models.config_mamba": _by_name(model.MambaConfig),
    "mamba_ssm.models.mixer_seq_simple": _MIXERS
    | _NORMS
    | _FILES
    | _by_name(model.MambaConfig, model.MixerModel, model.MambaLMHeadModel, model._init_weights)
    | _by_name(blocks.Block, blocks.GatedMLP, blocks.create_block, attention.MHA, generation.GenerationMixin),
    "mamba_ssm.modules.block": _by_name(blocks.Block, residual_norm.RMSNorm, residual_norm.layer_norm_fn),
    "mamba_ssm.modules.mamba2": _by_name(mamba.Mamba2) | _CONVOLUTIONS | _SSD | _STEP | {"RMSNormGated": norm.RMSNorm},
    "mamba_ssm.modules.mamba_simple": _by_name(mamba.Mamba) | _CONVOLUTIONS | _SCANS | _STEP | _NORMS,
    "mamba_ssm.modules.mha": _by_name(attention.MHA),
    "mamba_ssm.modules.mlp": _by_name(blocks.GatedMLP),
    "mamba_ssm.ops.selective_scan_interface": _SCANS
    | _by_name(references.selective_scan_ref, references.mamba_inner_ref),
    "mamba_ssm.ops.triton.layer_norm": _LAYER_NORM,
    "mamba_ssm.ops.triton.layernorm": _LAYER_NORM,  # its name before 2.0, which much published code still imports
    "mamba_ssm.ops.triton.layernorm_gated": _by_name(norm.RMSNorm, norm.LayerNorm, norm.rmsnorm_fn, norm.layernorm_fn)
    | {"rms_norm_ref": references.gated_rms_norm_ref},
    "mamba_ssm.ops.triton.selective_state_update": _STEP | _by_name(references.selective_state_update_ref),
    "mamba_ssm.ops.triton.ssd_combined": _SSD
    | _by_name(references.ssd_chunk_scan_combined_ref, references.ssd_selective_scan)
    | _by_name(references.mamba_conv1d_scan_ref, references.mamba_split_conv1d_scan_ref),
    "mamba_ssm.utils.generation": _by_name(
        inference.InferenceParams, generation.GenerationMixin, generation.decode, generation.sample
    ),
    "mamba_ssm.utils.hf": _FILES,
}
