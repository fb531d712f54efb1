"""The text model of transformers' Qwen3.5: Qwen3-Next's mixers with their projections apart, each followed by an MLP.

Its RoPE has three axes, which on text all hold the token's position.
"""

import dataclasses

from ssm_megatron.convert.families.qwen3_next import FAMILY as NEXT
from ssm_megatron.convert.families.qwen3_next import WRITES, mixers_in
from ssm_megatron.convert.families.shared import paired
from ssm_megatron.convert.rules import Fused

_PROJECTIONS = {"qkv": 3, "z": 1, "b": 1, "a": 1}
_OF_EXPERTS = ("num_experts", "num_experts_per_tok", "router_aux_loss_coef")

FAMILY = dataclasses.replace(
    NEXT,
    name="qwen3_5_text",
    wrapper="qwen3_5",
    architecture="Qwen3_5ForCausalLM",
    defaults={
        **{key: value for key, value in NEXT.defaults.items() if key not in _OF_EXPERTS},
        "vocab_size": 248320,
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_key_value_heads": 4,
        "intermediate_size": 12288,
    },
    reads={**NEXT.reads, "layers": lambda c: paired(mixers_in(c), "mlp")},
    writes=WRITES | {"mtp_num_hidden_layers": None},
    tensors={
        **{kind: table for kind, table in NEXT.tensors.items() if kind != "moe"},
        "gated_delta": {
            **NEXT.tensors["gated_delta"],
            "in_proj.*": Fused({f"linear_attn.in_proj_{name}.*": count for name, count in _PROJECTIONS.items()}),
        },
    },
    prediction_config={"mtp_num_hidden_layers": 1},
    renames={r"^model\.language_model\.": "model."},
    unused={**NEXT.unused, "the vision encoder": r"^model\.visual\."},
)
