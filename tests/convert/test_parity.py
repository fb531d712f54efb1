"""Converted models compute what their sources do. A test takes many families, so that they share its ranks."""

import json

import pytest
import torch

from ssm_megatron_launch import convert
from support import original_formats
from support.converted import assert_same_logits, logits_of_each, loss_of
from support.families import CLASSICS, VARIANTS, reloaded, their_logits, tiny_model
from support.ranks import run_ranks


@pytest.mark.slow
def test_imports_give_the_same_logits(tmp_path):
    folders, expected, gradients = {}, {}, {}
    for name in CLASSICS:
        model, folders[name] = tiny_model(name), tmp_path / name / "ours"
        model.save_pretrained(tmp_path / name / "theirs", max_shard_size="20KB")
        convert(tmp_path / name / "theirs", folders[name], "megatron")
        logits = their_logits(model)
        (gradients[name],) = torch.autograd.grad(loss_of(logits), model.get_input_embeddings().weight)
        expected[name] = logits.detach()
    for name in original_formats.CONFIGS:
        (state, expected[name]), folders[name] = original_formats.define(name), tmp_path / name / "ours"
        source, config = original_formats.save(name, state, tmp_path / name / "theirs")
        convert(source, folders[name], "megatron", config=config)

    (alone,), (first, second) = (run_ranks(count, logits_of_each, folders) for count in (1, 2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for name in folders:
        gradient = alone[name].pop("gradient")
        assert_same_logits(name, alone[name] | {f"{k} at TP2": v for k, v in first[name].items()}, expected[name])
        if name in gradients:
            assert (gradient - gradients[name]).norm() < 1e-4 * gradient.norm(), name


@pytest.mark.parametrize("name", VARIANTS)
@torch.no_grad()
def test_round_trip_gives_the_same_model_in_transformers(name, tmp_path):
    model = tiny_model(name)
    model.save_pretrained(tmp_path / "theirs", save_original_format=False)  # experts stacked, as they are in memory
    convert(tmp_path / "theirs", tmp_path / "ours", "megatron")
    convert(tmp_path / "ours", tmp_path / "again", "hf")
    again = reloaded(tmp_path / "again")
    assert (type(again), again.config.bos_token_id, again.generation_config.eos_token_id) == (type(model), 5, 7)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_same_logits(f"{name}, exported", {"exported": their_logits(again)}, their_logits(model))


@pytest.mark.each_megatron
@torch.no_grad()
def test_quick_round_trip(tmp_path):
    model = tiny_model("nemotron_h")
    model.save_pretrained(tmp_path / "theirs")
    convert(tmp_path / "theirs", tmp_path / "ours", "megatron")
    convert(tmp_path / "ours", tmp_path / "again", "hf")
    found = run_ranks(2, logits_of_each, {"ours": tmp_path / "ours"})[0]["ours"]
    found["exported"] = their_logits(reloaded(tmp_path / "again"))
    assert_same_logits("nemotron_h", found, their_logits(model))


@torch.no_grad()
def test_original_mamba_goes_straight_to_transformers(tmp_path):
    state, expected = original_formats.define("mamba_ssm/1")
    convert(original_formats.save("mamba_ssm/1", state, tmp_path / "theirs")[0], tmp_path / "hf", "hf")
    assert json.loads((tmp_path / "hf/config.json").read_text())["model_type"] == "mamba"
    assert_same_logits("mamba_ssm, exported", {"exported": their_logits(reloaded(tmp_path / "hf"))}, expected)
