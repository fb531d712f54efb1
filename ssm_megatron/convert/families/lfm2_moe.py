"""transformers' LFM2 with experts, which take the MLP's place after the first few layers."""

from ssm_megatron.convert.families.lfm2 import DEFAULTS, KINDS, WRITES
from ssm_megatron.convert.families.lfm2 import FAMILY as LFM2
from ssm_megatron.convert.families.shared import EXPERTS, SIGMOID_ROUTER, expert_tensors, kinds_in
from ssm_megatron.convert.family import Config, Family


def _layers(c: Config) -> list[str]:
    numbered = enumerate(kinds_in(c, "layer_types", [], KINDS))
    return [kind for n, mixer in numbered for kind in (mixer, "mlp" if n < c["num_dense_layers"] else "moe")]


FAMILY = Family(
    name="lfm2_moe",
    architecture="Lfm2MoeForCausalLM",
    defaults={
        **DEFAULTS,
        "hidden_size": 2048,
        "intermediate_size": 7168,
        "num_dense_layers": 2,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1792,
        "use_expert_bias": True,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    },
    implied=LFM2.implied,
    aliases={"tie_embedding": "tie_word_embeddings"},
    only=LFM2.only,
    same={
        **LFM2.same,
        "moe.experts": "num_experts",
        **EXPERTS,
        "moe.router_bias": "use_expert_bias",
        "moe.routed_multiplier": "routed_scaling_factor",
    },
    reads={
        **{ours: entry for ours, entry in LFM2.reads.items() if ours != "mlp.size"},  # here it is taken as it stands
        "layers": _layers,
        **SIGMOID_ROUTER,
        "moe.renormalize_eps": lambda c: 1e-6 if c["norm_topk_prob"] else None,
    },
    writes=WRITES | {"num_dense_layers": lambda s: s["layers"].count("mlp")},
    placeholders=LFM2.placeholders,
    layer_prefix=LFM2.layer_prefix,
    tensors={
        **LFM2.tensors,
        "moe": {
            "input_norm": "ffn_norm.weight",
            "router": "feed_forward.gate.weight",
            "router_bias": "feed_forward.expert_bias",
            **expert_tensors("feed_forward.experts", "w1", "w3", "w2"),
        },
    },
)
