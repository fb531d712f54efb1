"""state-spaces/mamba's own format: Mamba-1 or Mamba-2, with optional attention layers and MLPs."""

import torch
from torch import Tensor

from ssm_megatron.convert.families.shared import RESIDUAL, chosen, dt_limit, mamba1_tensors, paired
from ssm_megatron.convert.family import Config, Family
from ssm_megatron.convert.rules import Changed, RuleUse

# Their defaults for these are ours.
_BOTH = {
    "state_size": "d_state",
    "conv_width": "d_conv",
    "expand": "expand",
    "conv_bias": "conv_bias",
    "projection_bias": "bias",
}
_MAMBA2 = {"head_dim": "headdim", "groups": "ngroups", "ssm_size": "d_ssm", "D_per_channel": "D_has_hdim"}
_SAME = {
    **{f"mamba1.{ours}": f"ssm_cfg.{theirs}" for ours, theirs in (_BOTH | {"dt_rank": "dt_rank"}).items()},
    **{f"mamba2.{ours}": f"ssm_cfg.{theirs}" for ours, theirs in (_BOTH | _MAMBA2).items()},
    "attention.kv_heads": "attn_cfg.num_heads_kv",
    "attention.head_dim": "attn_cfg.head_dim",
    "attention.scale": "attn_cfg.softmax_scale",
    "attention.rope_base": "attn_cfg.rotary_emb_base",
}
_INITIAL_VALUES = ("dt_min", "dt_max", "dt_init", "dt_scale", "dt_init_floor", "conv_init", "A_init_range")
_KERNELS = ("chunk_size", "use_fast_path", "use_mem_eff_path", "sequence_parallel")


def _layers(c: Config) -> list[str]:
    mixer = chosen("ssm_cfg.layer", c["ssm_cfg.layer"], {"Mamba1": "mamba1", "Mamba2": "mamba2"})
    layers = ["attention" if n in (c["attn_layer_idx"] or ()) else mixer for n in range(c["n_layer"])]
    return paired(layers, "mlp") if c["d_intermediate"] else layers


def _norm(c: Config) -> str:
    return "off" if not c["ssm_cfg.rmsnorm"] else "before_gate" if c["ssm_cfg.norm_before_gate"] else "after_gate"


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _head_dim(c: Config) -> int:
    return c["attn_cfg.head_dim"] or c["d_model"] // c["attn_cfg.num_heads"]


def _rope_in_halves(qkv: Tensor, use: RuleUse) -> Tensor:
    """Interleaved RoPE turns neighbouring channels together. Reordering those of q and k alike changes no score."""
    if not use.config["attn_cfg.rotary_emb_interleaved"]:
        return qkv
    channels, turned = torch.arange(_head_dim(use.config)), use.config["attn_cfg.rotary_emb_dim"]
    order = torch.cat([channels[:turned:2], channels[1:turned:2], channels[turned:]])
    qk, v = qkv.split([sum(use.parts[:2]), use.parts[2]])
    return torch.cat([qk.unflatten(0, (-1, len(order)))[:, order].flatten(0, 1), v])


FAMILY = Family(
    name="mamba_ssm",
    marker="d_model",
    defaults={
        **dict.fromkeys(_SAME.values()),
        **dict.fromkeys(f"ssm_cfg.{name}" for name in (*_INITIAL_VALUES, *_KERNELS)),
        "d_model": 2560,
        "n_layer": 64,
        "d_intermediate": 0,
        "vocab_size": 50277,
        "pad_vocab_size_multiple": 8,
        "tie_embeddings": True,
        "rms_norm": True,
        "residual_in_fp32": True,
        "fused_add_norm": True,
        "ssm_cfg.layer": "Mamba1",
        "ssm_cfg.rmsnorm": True,
        "ssm_cfg.norm_before_gate": False,
        "ssm_cfg.dt_limit": None,
        "attn_layer_idx": (),
        "attn_cfg.num_heads": None,
        "attn_cfg.qkv_proj_bias": True,
        "attn_cfg.out_proj_bias": True,
        "attn_cfg.rotary_emb_dim": 0,
        "attn_cfg.rotary_emb_interleaved": False,
        "attn_cfg.causal": False,
        "attn_cfg.d_conv": 0,
        "attn_cfg.mlp_dim": 0,
    },
    sections=("ssm_cfg", "attn_cfg"),
    closed=True,
    only={
        "ssm_cfg.layer": ("Mamba1", "Mamba2"),
        "rms_norm": (True,),
        "attn_cfg.causal": lambda c: (True,) if "attention" in _layers(c) else (True, False),
        "attn_cfg.d_conv": (0,),
        "attn_cfg.mlp_dim": (0,),
    },
    same={
        **_SAME,
        **RESIDUAL,
        "hidden_size": "d_model",
        "tie_embeddings": "tie_embeddings",
        "attention.heads": "attn_cfg.num_heads",
        "attention.qkv_bias": "attn_cfg.qkv_proj_bias",
        "attention.out_bias": "attn_cfg.out_proj_bias",
    },
    reads={
        "layers": _layers,
        "vocab_size": lambda c: _rounded_up(c["vocab_size"], c["pad_vocab_size_multiple"]),
        "mamba2.norm": _norm,
        "mamba2.dt_limit": dt_limit("ssm_cfg.dt_limit"),
        "attention.rope_fraction": lambda c: c["attn_cfg.rotary_emb_dim"] / _head_dim(c),
        "mlp.size": lambda c: _rounded_up(c["d_intermediate"], 128),
    },
    layer_prefix="backbone.layers.{}.",
    tensors={
        "embedding": {"embedding": "backbone.embedding.weight"},
        "mamba1": mamba1_tensors("norm.weight", "mixer"),
        "mamba2": {"input_norm": "norm.weight", "*": "mixer.*"},
        "attention": {
            "input_norm": "norm.weight",
            "qkv.*": Changed("mixer.in_proj.*", _rope_in_halves),
            "out.*": "mixer.out_proj.*",
        },
        "mlp": {
            "input_norm": "norm2.weight",
            "up.*": Changed("mlp.fc1.*", lambda rows, use: rows.roll(use.parts[0], 0)),  # their gate comes second
            "down.*": "mlp.fc2.*",
        },
        "head": {"final_norm": "backbone.norm_f.weight", "output": "lm_head.weight"},
    },
)
