"""Random models in the formats of state-spaces/mamba, StripedHyena and Evo 2, and each one's logits by definition.

A model draws each tensor as its definition first uses it, so the state dict holds exactly what the logits need.
"""

import io
import json

import torch
import torch.nn.functional as F

from ssm_megatron.mixers import Mamba1Config, Mamba2Config
from ssm_megatron.settings.reading import write_yaml
from support import definitions
from support.converted import TOKENS, VOCABULARY, random_value

SIZE = 32
_MAMBA = {"d_model": SIZE, "n_layer": 2, "vocab_size": VOCABULARY - 5, "pad_vocab_size_multiple": 16}
_STRIPED = {
    "vocab_size": VOCABULARY,
    "hidden_size": SIZE,
    "num_attention_heads": 4,
    "short_filter_length": 3,
    "state_size": 3,
    "eps": 2e-3,
    "rotary_emb_base": 50,
    "model_parallel_size": 1,
    "num_filters": SIZE,
}
_EVO2 = _STRIPED | {
    "num_layers": 4,
    "hcs_layer_idxs": [0],
    "hcm_layer_idxs": [1],
    "attn_layer_idxs": [2],
    "hcl_layer_idxs": [3],
    "hcs_filter_length": 7,
    "hcs_filter_groups": 4,
    "hcm_filter_length": 128,
    "hcm_filter_groups": 8,
    "inner_mlp_size": 20,
    "mlp_activation": "gelu",
    "tie_embeddings": True,
    "hyena_out_proj_bias": True,
    "mha_out_proj_bias": True,
    "tokenizer_type": "CharLevelTokenizer",
}
CONFIGS = {
    "mamba_ssm/1": _MAMBA | {"ssm_cfg": {"d_state": 6, "d_conv": 3, "dt_rank": 5, "bias": True, "dt_min": 0.01}},
    "mamba_ssm/2": _MAMBA
    | {
        "d_intermediate": 100,
        "tie_embeddings": False,
        "ssm_cfg": {
            "layer": "Mamba2",
            "d_state": 4,
            "headdim": 8,
            "ngroups": 2,
            "d_ssm": 48,
            "D_has_hdim": True,
            "norm_before_gate": True,
            "dt_limit": [0.1, float("inf")],
        },
        "attn_layer_idx": [1],
        "attn_cfg": {
            "causal": True,
            "num_heads": 4,
            "num_heads_kv": 2,
            "head_dim": 12,
            "softmax_scale": 0.4,
            "rotary_emb_dim": 8,
            "rotary_emb_base": 50.0,
            "rotary_emb_interleaved": True,
        },
    },
    "stripedhyena": _STRIPED
    | {
        "num_layers": 2,
        "hyena_layer_idxs": [0, 2],
        "attn_layer_idxs": [1],
        "hyena_filter_groups": 1,
        "short_filter_bias": True,
        "proj_groups": 2,
        "inner_size_multiple_of": 16,
        "qkv_proj_bias": True,
        "mha_out_proj_bias": False,
        "tie_embeddings": False,
        "use_flash_rmsnorm": True,
    },
    "evo2": _EVO2
    | {
        "interleave": True,
        "column_split_hyena": False,
        "evo2_style_activations": True,
        "qkv_proj_bias": False,
        "use_interpolated_rotary_pos_emb": True,
        "rotary_emb_scaling_factor": 4,
    },
    "evo2/flipped": _EVO2 | {"hyena_flip_x1x2": True, "qkv_proj_bias": True, "short_filter_bias": True},
}


class Drawn(dict):
    def __init__(self, rope_rounding):
        self.generator, self.rope_rounding = torch.Generator().manual_seed(0), rope_rounding

    def __call__(self, name, *shape, change=lambda value: value):
        self[name] = change(random_value(name, shape, self.generator))
        return self[name].double()

    def linear(self, name, x, outputs, bias=False):
        return F.linear(
            x, self(f"{name}.weight", outputs, x.shape[-1]), self(f"{name}.bias", outputs) if bias else None
        )


def _attend(q, k, v, turned, base, neighbours=False, scale=None, stretch=1, rounding=torch.float32):
    """All are [B,L,heads,P]. RoPE is a complex product."""
    frequencies = (base ** -(torch.arange(0, turned, 2) / turned)).to(rounding)
    angles = torch.arange(q.shape[1])[:, None, None].double() / stretch * frequencies
    real = torch.arange(0, turned, 2) if neighbours else torch.arange(turned // 2)
    imaginary = real + (1 if neighbours else turned // 2)
    q, k = q.clone(), k.clone()
    for x in (q, k):
        x[..., real], x[..., imaginary] = torch.view_as_real(
            torch.complex(x[..., real], x[..., imaginary]) * (1j * angles).exp()
        ).unbind(-1)
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, is_causal=True, scale=scale, enable_gqa=True).transpose(1, 2)


def _mamba_mixer(draw, at, x, is_first):
    if is_first:
        settings, define = Mamba1Config(state_size=6), definitions.mamba1
        shapes = {"in_proj.weight": (128, SIZE), "in_proj.bias": (128,), "out_proj.bias": (SIZE,)}
        shapes |= {"conv1d.weight": (64, 1, 3), "x_proj.weight": (17, 64), "dt_proj.weight": (64, 5)}
        shapes |= {"dt_proj.bias": (64,), "A_log": (64, 6), "D": (64,)}
    else:
        shape = {"state_size": 4, "head_dim": 8, "groups": 2, "ssm_size": 48, "D_per_channel": True}
        settings, define = Mamba2Config(**shape, norm="before_gate", dt_limit=(0.1, 1e9)), definitions.mamba2
        shapes = {"in_proj.weight": (150, SIZE), "conv1d.weight": (64, 1, 4), "norm.weight": (48,)}
        shapes |= {"dt_bias": (6,), "A_log": (6,), "D": (48,)}
    shapes |= {"conv1d.bias": (64,), "out_proj.weight": (SIZE, 64)}
    weights = {name.replace("dt_proj.bias", "dt_bias"): draw(at + name, *shape) for name, shape in shapes.items()}
    return define(settings, weights, x.transpose(0, 1)).transpose(0, 1)


def _mamba(draw, config):
    def norm(name, x):
        return F.rms_norm(x, [SIZE], draw(f"{name}.weight", SIZE), 1e-5)

    x = draw("backbone.embedding.weight", VOCABULARY, SIZE)[TOKENS]
    for layer in range(config["n_layer"]):
        at = f"backbone.layers.{layer}."
        if layer in config.get("attn_layer_idx", ()):
            qkv = draw.linear(f"{at}mixer.in_proj", norm(f"{at}norm", x), 96, True).unflatten(-1, (8, 12))
            y = _attend(*qkv.split([4, 2, 2], 2), turned=8, base=50, neighbours=True, scale=0.4)
            x = x + draw.linear(f"{at}mixer.out_proj", y.flatten(2), SIZE, True)
        else:
            x = x + _mamba_mixer(draw, f"{at}mixer.", norm(f"{at}norm", x), "layer" not in config["ssm_cfg"])
        if config.get("d_intermediate"):
            value, gate = draw.linear(f"{at}mlp.fc1", norm(f"{at}norm2", x), 256).chunk(2, -1)
            x = x + draw.linear(f"{at}mlp.fc2", value * F.silu(gate), SIZE)
    return _head(draw, norm("backbone.norm_f", x), "lm_head", config, "backbone.embedding.weight")


def _head(draw, x, name, config, embedding):
    if not config.get("tie_embeddings", True):
        return draw.linear(name, x, VOCABULARY)
    draw[f"{name}.weight"] = draw[embedding]
    return x @ draw[embedding].double().T


def _filtered(x, taps):
    """x is [B,L,C], and taps [groups,ages]."""
    taps = taps.repeat_interleave(x.shape[2] // len(taps), 0)[:, : x.shape[1]]
    return sum(F.pad(x, (0, 0, age, 0))[:, : x.shape[1]] * tap for age, tap in enumerate(taps.T))


def _inner_filter(draw, at, x, config, layer):
    ages = torch.arange(x.shape[1])
    if layer in config.get("hcs_layer_idxs", ()):
        return _filtered(x, draw(f"{at}h", 4, 1, 7)[:, 0].flip(1))
    if layer in config.get("hcm_layer_idxs", ()):
        taps = draw(f"{at}h", 8, 1, 128)[:, 0]
    elif layer in config.get("hcl_layer_idxs", ()):
        log_poles = draw(f"{at}log_poles", SIZE, 3, 1, change=lambda t: -0.1 * t.clamp(min=-1).add(1))  # some are 0
        taps = (draw(f"{at}residues", SIZE, 3, change=lambda t: t / 3)[..., None] * (log_poles * ages).exp()).sum(1)
    else:
        poles = torch.view_as_complex(draw(f"{at}poles", SIZE, 3, 1, 2, change=lambda t: 0.7 * (3 * t).tanh()))
        taps = (torch.view_as_complex(draw(f"{at}residues", SIZE, 3, 1, 2, change=lambda t: t / 3)) * poles**ages).real
        taps = taps.sum(1)
    return _filtered(x, taps) + draw(f"{at}D", SIZE) * x


def _hyena(draw, at, x, config, layer):
    is_evo2 = "hcl_layer_idxs" in config
    z = draw.linear(f"{at}projections", x, 3 * SIZE, config["qkv_proj_bias"] or not is_evo2)
    z = _filtered(z, draw(f"{at}filter.short_filter_weight", 3 * SIZE, 1, 3)[:, 0].flip(1))
    if config.get("short_filter_bias"):
        z = z + draw(f"{at}filter.short_filter_bias", 3 * SIZE)
    stream = torch.arange(3 * SIZE) // (1 if config.get("interleave") else 8) % 3
    gate, first, value = (z[..., stream == n] for n in ((1, 0, 2) if config.get("hyena_flip_x1x2") else (0, 1, 2)))
    y = gate * _inner_filter(draw, f"{at}filter.", first * value, config, layer)
    if is_evo2:
        draw[f"{at}projections._extra_state"] = io.BytesIO(b"scales")
    return draw.linear(f"{at}out_filter_dense", y, SIZE, True)


def _striped_attention(draw, at, x, config):
    if "hcl_layer_idxs" in config:
        qkv = draw.linear(f"{at}Wqkv", x, 96, config["qkv_proj_bias"]).unflatten(-1, (4, 3, 8)).unbind(3)
    else:
        qkv = draw.linear(f"{at}Wqkv", x, 64, True).unflatten(-1, (8, 8)).split([4, 2, 2], 2)
    draw[f"{at}rotary_emb.inv_freq"] = 1 / 50 ** (torch.arange(0, 8, 2) / 8)
    y = _attend(
        *qkv, turned=8, base=50, stretch=config.get("rotary_emb_scaling_factor", 1), rounding=draw.rope_rounding
    )
    return draw.linear(f"{at}out_proj", y.flatten(2), SIZE, config["mha_out_proj_bias"])


def _striped(draw, config):
    def norm(name, x):
        squares, eps = x.square().mean(-1, keepdim=True), config["eps"]
        divisor = (squares + eps).sqrt() if config.get("use_flash_rmsnorm") else squares.sqrt() + eps
        return x / divisor * draw(f"{name}.scale", SIZE)

    x = draw("embedding_layer.weight", VOCABULARY, SIZE)[TOKENS]
    for layer in range(config["num_layers"]):
        at = f"blocks.{layer}."
        if layer in config["attn_layer_idxs"]:
            x = x + _striped_attention(draw, f"{at}inner_mha_cls.", norm(f"{at}pre_norm", x), config)
        else:
            x = x + _hyena(draw, at, norm(f"{at}pre_norm", x), config, layer)
        normed, inner = norm(f"{at}post_norm", x), config.get("inner_mlp_size", 96)
        gate, value = (draw.linear(f"{at}mlp.{name}", normed, inner) for name in ("l1", "l2"))
        if layer == 0 or not config.get("evo2_style_activations"):
            gate = getattr(F, config.get("mlp_activation", "silu"))(gate)
        x = x + draw.linear(f"{at}mlp.l3", gate * value, SIZE)
    return _head(draw, norm("norm", x), "unembed", config, "embedding_layer.weight")


def define(variant, rope_rounding=torch.float32):
    """The state dict, and the logits of `TOKENS`."""
    draw = Drawn(rope_rounding)
    logits = (_mamba if variant.startswith("mamba") else _striped)(draw, CONFIGS[variant])
    return dict(draw), logits.float()


def save(variant, state, folder, **changes):
    """As its authors publish it. Returns the source and the config to name."""
    folder.mkdir(parents=True)
    if variant.startswith("mamba"):
        torch.save(state, folder / "pytorch_model.bin")
        (folder / "config.json").write_text(json.dumps(CONFIGS[variant] | changes))
        return folder, None
    torch.save(state, folder / "weights.pt")
    (folder / "settings.yml").write_text(write_yaml(CONFIGS[variant] | changes))
    return folder / "weights.pt", folder / "settings.yml"
