"""The options that published models need, in training; and trained models on their way out."""

import pytest
import torch
import transformers
from torch.distributed.checkpoint import FileSystemReader

from ssm_megatron_launch import convert
from ssm_megatron_launch.recipes.stored import open_stored
from support.converted import TOKENS, assert_same_logits, logits_of_each, train_each
from support.families import reloaded
from support.ranks import run_ranks
from support.runs import QUICK, assert_same_run, layout, metrics, stored_tensors

_SMALL = [*QUICK, "training.steps=3", "training.global_batch_size=4", "model.hidden_size=32", "model.init_std=0.2"]
_SMALL += ["model.mamba2={head_dim: 8, state_size: 4, groups: 2}", "model.attention={heads: 4, kv_heads: 2}"]
_EVERY_OPTION = [
    "model={layers: ME*-E-, embedding_multiplier: 3, residual_multiplier: 0.7, logits_divisor: 1.7}",
    "model={norm_eps_outside: true, mlp: {size: 16, activation: bilinear, first_activation: geglu, bias: true}}",
    "model.moe={experts: 4, size: 8, scores: sigmoid, groups: 2, routed_multiplier: 2, aux_loss_weight: 0}",
    "model.moe={shared_size: 8, shared_bias: true}",
]
_NEMOTRON = ["model={layers: M*E-, mlp: {size: 16, activation: gelu}}"]
_NEMOTRON += ["model.moe={experts: 4, size: 8, scores: sigmoid, shared_size: 8, activation: gelu}"]


def _keys(folder):
    keys = FileSystemReader(folder).read_metadata().state_dict_metadata
    return {key for key in keys if key.startswith(("embedding", "decoder", "output_layer"))}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    alone = {"one": _EVERY_OPTION, "balanced": [*_EVERY_OPTION, "model.moe.aux_loss_weight=10", "training.steps=1"]}
    split = {
        "tensor": _EVERY_OPTION + layout(tensor=2, sequence=True),
        "pipeline": _EVERY_OPTION + layout(pipeline=2),
        "nemotron": _NEMOTRON + layout(tensor=2, sequence=True),
    }
    for ranks, recipes in enumerate([alone, split], 1):
        run_ranks(ranks, train_each, [[*_SMALL, *words, f"output={folder / name}"] for name, words in recipes.items()])
    return folder


@pytest.mark.slow
def test_training_and_export(runs):
    """One test, so that parallel workers do not each train the runs."""
    for name in ("tensor", "pipeline"):
        assert_same_run(metrics(runs / name), metrics(runs / "one"))
    plain, balanced = (metrics(runs / name)[0] for name in ("one", "balanced"))
    assert balanced["loss"] == plain["loss"] and balanced["grad_norm"] > 1.1 * plain["grad_norm"]

    for name in ("pipeline", "nemotron"):
        convert(runs / name, runs / f"{name} weights", "megatron")
        checkpoint, weights = open_stored(runs / name), stored_tensors(runs / f"{name} weights")
        assert open_stored(runs / f"{name} weights").description == checkpoint.description
        assert _keys(runs / f"{name} weights") == _keys(checkpoint.folder)
        assert weights.keys() <= _keys(checkpoint.folder)  # and so no optimizer
        trained = stored_tensors(checkpoint.folder)
        torch.testing.assert_close(weights, {key: trained[key] for key in weights}, rtol=0, atol=0)

    convert(runs / "nemotron", runs / "hf", "hf")  # its embeddings are tied, and this family's are not
    model, tokenizer = reloaded(runs / "hf"), transformers.AutoTokenizer.from_pretrained(runs / "hf")
    (found,) = run_ranks(1, logits_of_each, {"run": runs / "nemotron"})
    assert_same_logits("trained", {"run": found["run"]["whole"]}, model(TOKENS).logits.detach())
    assert tokenizer.encode("né ÿ") == list("né ÿ".encode()) and tokenizer.decode(list("né".encode())) == "né"
    assert (model.config.model_type, model.config.eos_token_id, tokenizer.eos_token_id) == ("nemotron_h", 255, 255)
