"""Falcon-H1's and LFM2's layers in whole models. tests/convert compares them with transformers."""

import dataclasses
import re

import pytest
import torch
from megatron.core import dist_checkpointing
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams

import ssm_megatron_patches as patches
from ssm_megatron.errors import SettingsError
from ssm_megatron.mcore import build_model
from ssm_megatron.mcore.checkpoints import Share, Snapshot
from ssm_megatron.mixers import AttentionConfig, Mamba2Config, ShortConvConfig, SideBySideConfig
from ssm_megatron.storage.reading import CheckpointReader
from ssm_megatron.storage.writing import write_index
from ssm_megatron_launch.recipes import load_recipe
from support.ranks import run_ranks
from support.runs import assert_same_run, layout, run
from support.stock import config_of, model_of, randomize, start

BLOCK = SideBySideConfig(
    mamba2=Mamba2Config(state_size=4, head_dim=8, in_proj_multipliers=(0.7, 1.3, 0.5, 1.9, 0.3), out_proj_bias=True),
    attention=AttentionConfig(heads=4, kv_heads=2, rope_fraction=1, qkv_bias=True, out_bias=True),
    mamba2_in_multiplier=1.2,
    mamba2_out_multiplier=0.6,
    attention_in_multiplier=0.8,
    attention_out_multiplier=1.4,
)
TOKENS = torch.randint(256, (1, 24), generator=torch.Generator().manual_seed(0))
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.mark.slow
def test_four_tensor_ranks_equal_one(tmp_path, short_documents):
    """TP 4 is above both the one group and the two key-value heads. tests/convert has TP2 x CP2."""
    settings = [
        "model={layers: PL-P, hidden_size: 32, mlp: {size: 32, bias: true, gate_multiplier: 2, output_multiplier: 3}}",
        "model.side_by_side={mamba2_in_multiplier: 2, attention_in_multiplier: 3, attention_out_multiplier: 0.5}",
        "model.side_by_side.mamba2={head_dim: 8, state_size: 4, in_proj_multipliers: [2, 3, 4, 5, 6]}",
        "model.side_by_side.attention={qkv_bias: true, out_bias: true}",
        f"data={{pack: true, validation_fraction: 0.05, path: {short_documents}}}",
        "training={steps: 3, global_batch_size: 2, validation_samples: 2}",
    ]
    expected = run(tmp_path / "one", *settings, recipe="tiny-side-by-side")
    found = run(tmp_path / "four", *settings, *layout(tensor=4, sequence=True), recipe="tiny-side-by-side")
    assert_same_run(found, expected)


def _checked_logits(model):
    """Of one document, once packed ones are seen to stay apart."""
    whole = model.eval()(TOKENS, None, None)
    edges = torch.tensor([0, 1, 9, 24], dtype=torch.int32)
    packing = PackedSeqParams("thd", edges, edges, max_seqlen_q=15, max_seqlen_kv=15)
    alone = torch.cat([model(document, None, None) for document in TOKENS.split([1, 8, 15], 1)], 1)
    torch.testing.assert_close(model(TOKENS, None, None, packed_seq_params=packing), alone, **CLOSE)
    assert (whole - alone).abs().max() > 0.01
    return whole


def _keys(model):
    shards = dist_checkpointing.dict_utils.nested_values(model.sharded_state_dict())
    return {shard.key for shard in shards if "_extra_state" not in shard.key}


@torch.no_grad()
def _grafted(folder):
    start()
    ours = build_model(
        config_of(2), [BLOCK, ShortConvConfig()], vocab_size=256, sequence_length=48, tie_embeddings=False
    )
    randomize(ours)
    expected = _checked_logits(ours)
    snapshot = Snapshot(Share(ours.sharded_state_dict()), copy=False)
    write_index(folder, snapshot.write(folder), snapshot.common)

    with patches.apply(side_by_side=BLOCK):
        stock = model_of("PL", attention_output_gate=True, qk_layernorm=True)  # for its own attention alone
    assert _keys(stock) == _keys(ours)
    Share(stock.sharded_state_dict()).load(CheckpointReader(folder))
    torch.testing.assert_close(_checked_logits(stock), expected, **CLOSE)

    # In attention's place, the norm is the layer's own in one spec and inside the first projection in the other.
    with patches.apply(side_by_side=BLOCK, layers={0: "side_by_side"}):
        local = get_gpt_layer_local_spec(normalization="RMSNorm")
        models = [model_of("*"), GPTModel(config_of(1), local, 256, 48, position_embedding_type="none")]
    own = {key.replace("mixer.in_proj.layer_norm", "self_attention.linear_qkv.layer_norm") for key in _keys(ours)}
    for model in models:
        block = {key for key in _keys(model) if ".layers.0." in key and ".mlp." not in key}
        assert block == {key for key in own if ".layers.0." in key}
        randomize(model)
        _checked_logits(model)


@pytest.mark.each_megatron
def test_a_graft_computes_what_our_own_model_does_from_its_checkpoint(tmp_path):
    run_ranks(1, _grafted, tmp_path)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("side_by_side.mamba2.head_dim=5", "in its mamba2 branch, head_dim=5 must divide"),
        ("side_by_side.attention.kv_heads=3", "in its attention branch, kv_heads=3 must divide"),
        ("side_by_side.attention.norm_position=after", "the branches share one norm"),
        ("side_by_side.mamba2.in_proj_multipliers=[1,2]", "must be five positive numbers, not [1.0, 2.0]"),
        ("side_by_side.attention_out_multiplier=0", "attention_out_multiplier must be positive"),
        ("mlp={activation: gelu, gate_multiplier: 2}", "gate_multiplier needs an activation with a gate"),
    ],
)
def test_impossible_settings_are_named(setting, message):
    with pytest.raises(SettingsError, match=re.escape(message)):
        load_recipe("tiny-side-by-side", [f"model.{setting}"])


def test_both_branches_answer_for_the_layer():
    block = dataclasses.replace(BLOCK, attention=AttentionConfig(heads=2, window=(4, None)))
    assert [block.for_layer(index).attention.window for index in range(3)] == [4, None, 4]
    assert "attention's 2 heads" in block.tensor_parallel_obstacle(32, 4)
    assert "Mamba-2's 4 rows of B" in block.tensor_parallel_obstacle(32, 8)
