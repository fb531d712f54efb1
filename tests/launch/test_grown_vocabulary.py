"""A run that starts from a model and raises `model.vocab_size` has that model's loss."""

import math
import shutil

import numpy as np
import pytest
import torch
import transformers

from ssm_megatron_launch import convert
from ssm_megatron_launch.data.indexed import write_index
from ssm_megatron_launch.job.preflight import plan_job
from ssm_megatron_launch.job.vocabulary import without_idle_rows
from ssm_megatron_launch.recipes import load_recipe
from support.converted import train_each
from support.ranks import run_ranks
from support.runs import QUICK, assert_same_run, metrics, stored_tensors

pytestmark = pytest.mark.slow
SHORT = [*QUICK, "training={steps: 2, global_batch_size: 2, validation_samples: 1}", "checkpoint.every=1"]
SHORT.append("training.adam_eps=1e-3")  # such logits leave more rounding in small gradients, which Adam would magnify
LAST = "checkpoints/step-00000002"


def imported(folder, rows):
    """Its logits all lie near -21, where a row of zeros would take nearly all the weight."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 4}
    model = transformers.Mamba2ForCausalLM(transformers.Mamba2Config(vocab_size=rows, **sizes))
    model.backbone.embeddings.weight.data[:, 0] = 20
    model.lm_head.weight.data[:, 0] = -21 / 4
    logits = model(torch.arange(32)[None]).logits
    assert logits.min() > -22 and logits.max() < -20
    model.save_pretrained(folder / "hf")
    convert(folder / "hf", folder / "model", "megatron")
    return [*SHORT, f"init_from={folder / 'model'}"]


def test_rows_that_no_token_has_change_no_loss_checkpoint_or_export(tmp_path, short_documents):
    start = [*imported(tmp_path, 258), f"data.path={short_documents}"]
    plain, grown, resumed = (tmp_path / name for name in ("plain", "grown", "resumed"))
    run_ranks(4, train_each, [[*start, "model.vocab_size=260", "parallel.tensor=4", f"output={grown}"]])
    shutil.copytree(grown, resumed, ignore=shutil.ignore_patterns("step-00000002"))
    run_ranks(1, train_each, [[*start, f"output={plain}"], [*start, "model.vocab_size=260", f"output={resumed}"]])

    print(f"first loss {metrics(grown)[0]['loss']:.4f}, and {metrics(plain)[0]['loss']:.4f} with no rows added")
    assert metrics(grown)[0]["loss"] == pytest.approx(math.log(258), abs=0.05)
    for folder in (grown, resumed):
        assert_same_run(metrics(folder), metrics(plain))
        torch.testing.assert_close(stored_tensors(folder / LAST), stored_tensors(plain / LAST), rtol=0, atol=1e-4)
    convert(grown, tmp_path / "exported", "hf")
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported").lm_head.out_features == 258


def test_rows_for_new_tokens_start_as_the_mean_and_stay(tmp_path, short_documents):
    start = [*imported(tmp_path, 250), f"data.path={short_documents}", "training.lr=1e-9", f"output={tmp_path}/run"]
    run_ranks(2, train_each, [[*start, "model.vocab_size=300", "parallel.tensor=2"]])
    assert metrics(tmp_path / "run")[0]["loss"] == pytest.approx(math.log(256), abs=0.05)
    stored = stored_tensors(tmp_path / "run" / LAST)
    for table in (stored["embedding.word_embeddings.weight"], stored["output_layer.weight"]):
        torch.testing.assert_close(table[250:], table[:250].mean(0).expand(6, -1))


def test_a_run_keeps_the_rows_that_it_has_trained(tmp_path):
    """Earlier versions scored and saved every row that was asked for."""
    recipe = load_recipe("tiny-mamba2", imported(tmp_path, 260))
    assert without_idle_rows(recipe, [], None, tmp_path / "model").model.vocab_size == 260


def test_rows_stay_if_the_corpus_has_tokens_that_the_tokenizer_lacks(tmp_path):
    start = [*imported(tmp_path, 258), "model.vocab_size=300", f"data.path={tmp_path}/c", f"output={tmp_path}/run"]
    write_index(tmp_path / "c.idx", np.dtype(np.uint16), np.array([100, 200]))
    for token, rows in ((257, 258), (258, 300)):
        np.tile(np.array([token, 255], np.uint16), 100).tofile(tmp_path / "c.bin")
        assert plan_job(load_recipe("tiny-mamba2", start)).recipe.model.vocab_size == rows
