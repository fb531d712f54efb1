"""togethercomputer/stripedhyena, which Evo 1 uses too: complex modal filters and attention, each with a gated MLP."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ssm_megatron.convert.families.shared import SIZES, UNQUANTIZED, chosen, paired
from ssm_megatron.convert.family import Config, Family
from ssm_megatron.convert.rules import Changed, Joined, RuleUse
from ssm_megatron.errors import UserError
from ssm_megatron.mixers import AttentionConfig
from ssm_megatron.mixers.attention.rope import frequencies

ACTIVATIONS = {"silu": "swiglu", "gelu": "geglu"}


def listed_kinds(c: Config, lists: Mapping[str, str]) -> list[str]:
    """For each block, the kind of the first of these lists that holds its number."""
    kinds = []
    for number in range(c["num_layers"]):
        if not (found := [kind for key, kind in lists.items() if number in (c[key] or ())]):
            raise UserError(f"layer {number} is in none of {', '.join(lists)}")
        kinds.append(found[0])
    return kinds


def head_dim(c: Config) -> int:
    return c["hidden_size"] // c["num_attention_heads"]


def log_rates(log_magnitudes: Tensor) -> Tensor:
    """Our poles are exp(-exp(log_rates)). Beyond the clamp, float32 holds a pole of 1 or 0 all the same."""
    if not (log_magnitudes <= 0).all():
        raise ValueError("has a pole outside the unit circle, and our modal filters are always stable")
    return (-log_magnitudes.double()).clamp(1e-30, 100).log().float()


def _poles(pairs: Tensor) -> Tensor:
    return torch.view_as_complex(pairs[:, :, 0].double().contiguous())


def _pairs(use: RuleUse) -> tuple[int, ...]:
    return (*use.shape[:2], 1, 2)


def _mlp_size(c: Config) -> int:
    multiple = c["inner_size_multiple_of"] * c["model_parallel_size"]
    return c["inner_mlp_size"] or -(-(8 * c["hidden_size"] // 3) // multiple) * multiple


def _frequencies(settings: AttentionConfig) -> Tensor:
    return frequencies(settings, (settings.head_dim or 0) // 2)


FAMILY = Family(
    name="stripedhyena",
    marker="hyena_layer_idxs",
    tokenizer_end=lambda c: 0 if c.get("tokenizer_type") == "CharLevelTokenizer" else None,
    defaults={
        "attn_layer_idxs": (),
        "tie_embeddings": False,
        "use_flash_rmsnorm": False,
        "short_filter_bias": False,
        "column_split_hyena": True,
        "hyena_filter_groups": None,
        "proj_groups": 1,
        "qkv_proj_bias": True,
        "mha_out_proj_bias": True,
        "rotary_emb_base": 10000,
        "use_interpolated_rotary_pos_emb": False,
        "rotary_emb_scaling_factor": 1.0,
        "mlp_activation": "silu",
        "inner_mlp_size": None,
        "inner_size_multiple_of": 64,
        "model_parallel_size": 1,
    },
    # With long_fir_threshold their filter runs backward in time, from a tap that depends on the input's length.
    only=UNQUANTIZED | {"final_norm": (True,), "smeared_gqa": (False,), "long_fir_threshold": (None,)},
    same={
        **SIZES,
        "tie_embeddings": "tie_embeddings",
        "norm_eps": "eps",
        "hyena.conv_width": "short_filter_length",
        "hyena.conv_bias": "short_filter_bias",
        "hyena.modal.modes": "state_size",
        "attention.heads": "num_attention_heads",
        "attention.qkv_bias": "qkv_proj_bias",
        "attention.out_bias": "mha_out_proj_bias",
        "attention.rope_base": "rotary_emb_base",
    },
    reads={
        "layers": lambda c: paired(
            listed_kinds(c, {"attn_layer_idxs": "attention", "hyena_layer_idxs": "hyena"}), "mlp"
        ),
        "norm_eps_outside": lambda c: not c["use_flash_rmsnorm"],
        "hyena.interleave": lambda c: head_dim(c) if c["column_split_hyena"] else None,
        "hyena.in_proj_bias": True,
        "hyena.out_proj_bias": True,
        "hyena.modal.complex": True,
        # Their key counts the channels that share a filter, and by default all do.
        "hyena.modal.groups": lambda c: c["hidden_size"] // (c["hyena_filter_groups"] or c["hidden_size"]),
        "attention.kv_heads": lambda c: c["num_attention_heads"] // c["proj_groups"],
        "attention.head_dim": head_dim,
        "attention.rope_fraction": 1.0,
        "attention.rope_interpolation": lambda c: (
            c["rotary_emb_scaling_factor"] if c["use_interpolated_rotary_pos_emb"] else None
        ),
        "mlp.size": _mlp_size,
        "mlp.activation": lambda c: chosen("mlp_activation", c["mlp_activation"], ACTIVATIONS),
    },
    layer_prefix="blocks.{}.",
    tensors={
        "embedding": {"embedding": "embedding_layer.weight"},
        "hyena": {
            "input_norm": "pre_norm.scale",
            "in_proj.*": "projections.*",
            "conv1d.*": "filter.short_filter_*",
            "filter.log_rates": Changed("filter.poles", lambda t, use: log_rates(_poles(t).abs().log()), _pairs),
            "filter.angles": Changed("filter.poles", lambda t, use: _poles(t).angle().float(), _pairs),
            "filter.residues": Changed("filter.residues", lambda t, use: t[:, :, 0], _pairs),
            "filter.D": "filter.D",
            "out_proj.*": "out_filter_dense.*",
        },
        "attention": {
            "input_norm": "pre_norm.scale",
            "qkv.*": "inner_mha_cls.Wqkv.*",
            "out.*": "inner_mha_cls.out_proj.*",
        },
        "mlp": {"input_norm": "post_norm.scale", "up.*": Joined("mlp.l1.*", "mlp.l2.*"), "down.*": "mlp.l3.*"},
        "head": {"final_norm": "norm.scale", "output": "unembed.weight"},
    },
    renames={r"^backbone\.": ""},
    derived={"attention": {"inner_mha_cls.rotary_emb.inv_freq": _frequencies}},
)
