"""Megatron's own options for attention, experts and multi-token prediction, beside a grafted GatedDeltaNet."""

import pytest
import torch
import torch.nn.functional as F
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt import experimental_attention_variant_module_specs as variant_specs
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MLATransformerConfig
from megatron.core.transformer.enums import AttnMaskType

import ssm_megatron_patches as patches
from ssm_megatron.mcore import versions
from ssm_megatron.mcore.attention import CoreAttention
from ssm_megatron.mcore.graft.rewrite import Graft
from ssm_megatron.mcore.options import StackOptions
from ssm_megatron.parallel import ContextParallel
from ssm_megatron.settings.graft import graft_settings
from support.problems import assert_agree
from support.ranks import run_ranks
from support.runs import stored_tensors
from support.stock import config_of, randomize, start

pytestmark = [pytest.mark.each_megatron, pytest.mark.slow]

TOKENS = torch.randint(256, (1, 48), generator=torch.Generator().manual_seed(0))
EDGES = torch.tensor([0, 8, 12, 48], dtype=torch.int32)
DELTA = {
    "experimental_attention_variant": "gated_delta_net",
    "linear_attention_freq": [1, 0],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 6,
    "activation_func": F.silu,
}
EXPERTS = {"num_moe_experts": 2, "moe_shared_expert_intermediate_size": 8, "moe_shared_expert_gate": True}
LATENT_NORM = {"moe_use_norm_before_up_proj": True} if versions.VERSION.minor >= 21 else {}
CASES = {
    "gated window": {
        "window_size": (6, 0),
        "attention_output_gate": True,
        "qk_layernorm": True,
        "layernorm_zero_centered_gamma": True,
    },
    "latent attention": {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_head_dim": 6, "qk_pos_emb_head_dim": 4}
    | {"v_head_dim": 4, "qk_layernorm": True, "rope_type": "rope"},
    "latent experts": EXPERTS | LATENT_NORM | {"moe_latent_size": 8},
    "prediction": {"mtp_num_layers": 1},
}


def gpt(options):
    config = config_of(2, **DELTA, **options, **({"kind": MLATransformerConfig} if "kv_lora_rank" in options else {}))
    block = variant_specs.get_transformer_block_with_experimental_attention_variant_spec(config)
    prediction = get_gpt_mtp_block_spec(config, block, True) if config.mtp_num_layers else None
    model = GPTModel(config, block, 256, 48, position_embedding_type="rope", mtp_block_spec=prediction)
    randomize(model)
    return model


def states(model, tokens, **options):
    """[depths + 1,L,hidden]: what the output layer gets."""
    found = []
    last = model.mtp if model.config.mtp_num_layers else model.decoder
    with last.register_forward_hook(lambda module, inputs, output: found.append(output)):
        model(tokens, torch.zeros_like(tokens), None, labels=tokens, **options)
    return found[0].detach().view(-1, tokens.shape[1], found[0].shape[-1])


def _states(ranks, folder):
    start(cp=ranks)
    patches.apply()
    group, found = parallel_state.get_context_parallel_group(), {}
    packing = PackedSeqParams("thd", EDGES, EDGES, EDGES, EDGES, max_seqlen_q=36, max_seqlen_kv=36)
    forms = {"whole": ("zigzag", None, None), "packed": ("zigzag_per_document", EDGES, packing)}
    with torch.compiler.set_stance("force_eager"):
        for name, options in CASES.items():
            model = gpt(options)
            for form, (layout, edges, packed) in forms.items():
                own = ContextParallel(group, layout).shard(torch.arange(48)[None], edges)[0]
                found[name, form] = own, states(model, TOKENS[:, own], packed_seq_params=packed)
            if ranks == 1:
                _check_alone(name, model, found[name, "packed"][1], folder)
    if ranks == 1:
        _check_unequal_heads()
    else:
        with pytest.raises(ValueError, match="needs the zigzag context layout, and zigzag_per_document if packed"):
            Graft.of(config_of(2, mtp_num_layers=1), graft_settings({"packed_context_layout": "zigzag"}))
    return found


def _check_alone(name, model, packed, folder):
    alone = torch.cat([states(model, document) for document in TOKENS.split([8, 4, 36], 1)], 1)
    assert_agree({name: packed}, {name: alone}, 1e-4)
    model(TOKENS, torch.zeros_like(TOKENS), None, labels=TOKENS).sum().backward()
    assert [key for key, parameter in model.named_parameters() if not parameter.grad.any()] == []
    if name == "latent experts":
        dist_checkpointing.save(model.sharded_state_dict(), folder)


def _check_unequal_heads():
    groups = ProcessGroupCollection.use_mpu_process_groups()
    common = {"layer_number": 1, "attn_mask_type": AttnMaskType.causal, "pg_collection": groups, "softmax_scale": 0.7}
    attention = CoreAttention(config=config_of(1), options=StackOptions("auto", None, 0, False), **common)
    for width in (4, 12):
        inputs = *torch.randn(2, 9, 2, 4, 8), torch.randn(9, 2, 4, width)
        expected = F.scaled_dot_product_attention(*(t.permute(1, 2, 0, 3) for t in inputs), is_causal=True, scale=0.7)
        assert_agree({"y": attention(*inputs, None)}, {"y": expected.permute(2, 0, 1, 3).flatten(2)}, 1e-5)


def test_they_pack_and_split_over_context_ranks_without_transformer_engine(tmp_path):
    (expected,) = run_ranks(1, _states, 1, tmp_path)
    for found in run_ranks(2, _states, 2, None):
        wanted = {str(key): expected[key][1][:, own] for key, (own, _) in found.items()}
        assert_agree({str(key): values for key, (_, values) in found.items()}, wanted, 1e-4)
    latents = {
        key.rpartition("mlp.")[2]: t.shape[-2:] for key, t in stored_tensors(tmp_path).items() if "latent" in key
    }
    assert latents == {"fc1_latent_proj.weight": (8, 32), "fc2_latent_proj.weight": (32, 8)}
