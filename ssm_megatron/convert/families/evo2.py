"""Evo 2 (StripedHyena 2), as vortex reads it: short, medium and real modal filters, and attention."""

import dataclasses

import torch
from torch import Tensor

from ssm_megatron.convert.families.shared import paired
from ssm_megatron.convert.families.stripedhyena import FAMILY as FIRST
from ssm_megatron.convert.families.stripedhyena import head_dim, listed_kinds, log_rates
from ssm_megatron.convert.family import Config
from ssm_megatron.convert.refusals import PRECISIONS
from ssm_megatron.convert.rules import Changed, RuleUse
from ssm_megatron.convert.weight_files import WeightFiles

_LISTS = {
    "attn_layer_idxs": "attention",
    "hcl_layer_idxs": "modal",
    "hcm_layer_idxs": "medium",
    "hcs_layer_idxs": "short",
}
_LONG = 128  # from this many taps a filter has a D, and its first tap meets the current token


def _filters(c: Config) -> list[str]:
    """The shortest list that gives the layers' filters when taken in turn."""
    names = [kind for kind in listed_kinds(c, _LISTS) if kind != "attention"]
    return next(names[:n] for n in range(1, len(names) + 1) if names[n:] == names[:-n])


def _streams(rows: Tensor, use: RuleUse) -> Tensor:
    if not use.config["hyena_flip_x1x2"]:
        return rows
    return rows.unflatten(0, (-1, 3, use.settings.interleave or len(rows) // 3))[:, [1, 0, 2]].flatten(0, 2)


def _taps(h: Tensor, use: RuleUse) -> Tensor:
    return h[:, 0].flip(1) if h.shape[2] >= _LONG else h[:, 0]


def _qkv(rows: Tensor, use: RuleUse) -> Tensor:
    """With column_split, each head's q, k and v lie together."""
    if not use.config["column_split"]:
        return rows
    return torch.cat(rows.unflatten(0, (-1, 3, head_dim(use.config))).unbind(1)).flatten(0, 1)


def _rounding(files: WeightFiles) -> Config:
    """vortex computes with the stored frequencies of RoPE, and those of a 16-bit model are rounded in any type."""
    stored = next((files[name] for name in files.locations if name.endswith(".inv_freq")), None)
    for dtype in (torch.bfloat16, torch.float16):
        if isinstance(stored, Tensor) and torch.equal(stored.to(dtype).float(), stored.float()):
            return {"inv_freq_rounding": PRECISIONS[dtype]}
    return {}


FAMILY = dataclasses.replace(
    FIRST,
    name="evo2",
    marker="hcl_layer_idxs",
    defaults={
        **FIRST.defaults,
        **dict.fromkeys(_LISTS, ()),
        **dict.fromkeys(("hcs_filter_length", "hcs_filter_groups", "hcm_filter_length", "hcm_filter_groups")),
        "interleave": False,
        "hyena_flip_x1x2": False,
        "hyena_out_proj_bias": False,
        "column_split": True,
        "rotary_emb_base": 1000000,
        "mlp_activation": "gelu",
        "evo2_style_activations": False,
        "inv_freq_rounding": None,
    },
    shown_by_tensors=_rounding,
    only={
        **FIRST.only,
        "column_split_hyena": lambda c: (False,) if c["interleave"] else (False, True),
        "column_split": lambda c: (False, True) if c["proj_groups"] == 1 else (False,),
    },
    same={
        **FIRST.same,
        "hyena.in_proj_bias": "qkv_proj_bias",
        "hyena.out_proj_bias": "hyena_out_proj_bias",
        "hyena.short.taps": "hcs_filter_length",
        "hyena.short.groups": "hcs_filter_groups",
        "hyena.medium.taps": "hcm_filter_length",
        "hyena.medium.groups": "hcm_filter_groups",
        "attention.rope_rounding": "inv_freq_rounding",
    },
    reads={
        **{key: entry for key, entry in FIRST.reads.items() if not key.startswith("hyena.")},
        "layers": lambda c: paired((k if k == "attention" else "hyena" for k in listed_kinds(c, _LISTS)), "mlp"),
        "hyena.filter": _filters,
        "hyena.interleave": lambda c: 1 if c["interleave"] else FIRST.reads["hyena.interleave"](c),
        "hyena.short.skip": lambda c: (c["hcs_filter_length"] or 0) >= _LONG,
        "hyena.medium.skip": lambda c: (c["hcm_filter_length"] or 0) >= _LONG,
        "mlp.first_activation": FIRST.reads["mlp.activation"],
        "mlp.activation": lambda c: "bilinear" if c["evo2_style_activations"] else FIRST.reads["mlp.activation"](c),
    },
    unset=("hyena.medium.decay_range",),  # the stored taps include their envelope
    tensors={
        **FIRST.tensors,
        "hyena": {
            "input_norm": "pre_norm.scale",
            "in_proj.*": Changed("projections.*", _streams),
            "conv1d.*": Changed("filter.short_filter_*", _streams),
            "filter.weight": Changed("filter.h", _taps, lambda use: (use.shape[0], 1, use.shape[1])),
            "filter.log_rates": Changed(
                "filter.log_poles", lambda t, use: log_rates(t[..., 0]), lambda use: (*use.shape, 1)
            ),
            "filter.*": "filter.*",
            "out_proj.*": "out_filter_dense.*",
        },
        "attention": {**FIRST.tensors["attention"], "qkv.*": Changed("inner_mha_cls.Wqkv.*", _qkv)},
    },
    uses_derived=True,
    spare=r"\._extra_state$|\.filter\.t$",  # FP8 scales, and a cached list of positions
)
