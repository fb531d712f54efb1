"""The text model of transformers' Qwen3.5 with experts, which take every MLP's place and always renormalise."""

import dataclasses

from ssm_megatron.convert.families.qwen3_5_text import FAMILY as DENSE
from ssm_megatron.convert.families.qwen3_next import FAMILY as NEXT
from ssm_megatron.convert.families.qwen3_next import mixers_in
from ssm_megatron.convert.families.shared import aux_loss_weight, paired
from ssm_megatron.convert.family import Config


def _layers(c: Config) -> list[str]:
    return paired(mixers_in(c), "moe")


FAMILY = dataclasses.replace(
    DENSE,
    name="qwen3_5_moe_text",
    wrapper="qwen3_5_moe",
    architecture="Qwen3_5MoeForCausalLM",
    tokenizer_class="Qwen3_5Tokenizer",
    defaults={
        **NEXT.defaults,
        "vocab_size": 248320,
        "num_hidden_layers": 40,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    },
    same={ours: theirs for ours, theirs in NEXT.same.items() if ours != "moe.renormalize"},
    reads={
        **NEXT.reads,
        "layers": _layers,
        "moe.renormalize": True,
        "moe.aux_loss_weight": lambda c: aux_loss_weight(c, _layers(c)),
    },
    tensors={kind: table for kind, table in {**NEXT.tensors, **DENSE.tensors}.items() if kind != "mlp"},
)
