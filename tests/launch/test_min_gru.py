"""examples/min_gru, installed with pip, through every command. The released guide's class runs beside it."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from ssm_megatron_launch import convert, load_model
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.job.preflight import plan_job
from ssm_megatron_launch.recipes import load_recipe
from support import scripts
from support.plug_ins import install, write_package
from support.ranks import run_command, run_ranks
from support.runs import QUICK, assert_same_run, layout, metrics, run, stored_tensors

pytestmark = [pytest.mark.slow, pytest.mark.each_megatron]

ROOT = Path(__file__).parents[2]
RECIPE = ROOT / "examples/min_gru/recipe.yaml"
BOTH = ["model.layers=[min_gru, mlp, released_gru, mlp]", "model.hidden_size=32", "model.released_gru.expand=1"]
SPLIT = layout(tensor=2, context=2, sequence=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    install(site, RECIPE.parent)
    write_package(site, "released_gru", (ROOT / "tests/support/released_gru.py").read_text(), released_gru="MinGru")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        patch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
        yield site


@pytest.fixture(scope="module")
def trained(site, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    run(folder, *BOTH, "checkpoint.every=4", recipe=RECIPE)
    return folder


@pytest.mark.each_megatron(thorough=True)
def test_four_ranks_give_one_ranks_losses_and_resume_its_run(trained, tmp_path):
    expected = metrics(trained)
    assert expected[-1]["loss"] < expected[0]["loss"] - 0.3
    assert_same_run(run(tmp_path / "split", *BOTH, *SPLIT, recipe=RECIPE), expected)

    resumed = shutil.copytree(trained, tmp_path / "resumed")
    shutil.rmtree(resumed / "checkpoints/step-00000008")
    result = run_command(4, "train", RECIPE, *QUICK, *BOTH, *SPLIT, f"output={resumed}")
    assert result.returncode == 0, result.stderr
    assert metrics(resumed)[:4] == expected[:4]  # with their timings, so these steps were not run again
    assert_same_run(metrics(resumed), expected)
    with pytest.raises(AssertionError, match=r"model\.min_gru\.expand was 2 and is 1"):
        run(resumed, *BOTH, "model.min_gru.expand=1", recipe=RECIPE)


def _plan(*overrides):
    result = run_command(1, "plan", RECIPE, *overrides, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_plan_counts_its_parameters_and_flops(trained):
    plan = _plan(*BOTH, *SPLIT, "--devices", 4)
    stored = stored_tensors(trained / "checkpoints/step-00000008")
    weights = [tensor for key, tensor in stored.items() if key.startswith(("decoder.", "embedding."))]
    assert plan["parameters"] == sum(weight.numel() for weight in weights)
    assert plan["flops"]["token"] == 6 * sum(weight.numel() for weight in weights if weight.dim() == 2)
    assert plan["stages"][0]["without_recompute"]["traffic"]["context"] > 0
    assert {(found["tensor"], found["context"]) for found in plan["layouts"]} >= {(2, 2), (4, 1), (1, 4)}


def _generate(folder, context):
    with load_model(folder, context_parallel=context) as model:
        return model.generate([[5, 6, 7, 8, 9], [100]], max_new_tokens=6, temperature=0, stop_tokens=[])


def test_cached_generation_follows_the_training_pass(trained):
    alone, split = _generate(trained, 1), run_ranks(4, _generate, trained, 2)[0]
    with load_model(trained) as model:
        for prompt, *completions in zip([[5, 6, 7, 8, 9], [100]], alone, split, strict=True):
            tokens = torch.tensor([prompt + completions[0].tokens[:-1]])
            best = model.module(tokens, None, None)[0, len(prompt) - 1 :].log_softmax(-1).max(-1)  # with no cache
            for completion in completions:
                assert completion.tokens == best.indices.tolist()
                assert completion.logprobs == pytest.approx(best.values.tolist(), abs=1e-5)


def test_it_converts_and_starts_another_run(trained, tmp_path):
    convert(trained, tmp_path / "converted", "megatron")
    assert _generate(tmp_path / "converted", 1) == _generate(trained, 1)
    with pytest.raises(UserError, match=r"none has all of its kinds of layer \(min_gru, mlp, released_gru\)"):
        convert(trained, tmp_path / "exported", "hf")
    with pytest.raises(UserError, match=r"another model: model\.min_gru\.expand is 2 there and 1 here$"):
        plan_job(
            load_recipe(RECIPE, [f"init_from={trained}", f"output={tmp_path / 'other'}", "model.min_gru.expand=1"])
        )
    continued = run(tmp_path / "continued", f"init_from={tmp_path / 'converted'}", "training.steps=1")
    assert continued[0]["loss"] < metrics(trained)[0]["loss"] - 0.3


@pytest.mark.parametrize("model", ["", "--gpt"])
@pytest.mark.thorough("--gpt")
def test_it_is_grafted_onto_a_stock_script(site, tmp_path, model):
    flags = f"{model} --ssm-set layers.0=min_gru --ssm-set layers.2=released_gru --ssm-set min_gru.expand=3"
    scripts.assert_same_figures(scripts.train(flags, tp=2, cp=2), scripts.train(f"{flags} --save {tmp_path}"))
    stored = stored_tensors(next(tmp_path.rglob(".metadata")).parent)
    biases = [len(stored[key]) for key in sorted(stored) if key.endswith("gate_bias") and "optimizer" not in key]
    assert biases == [3 * 32, 2 * 32]


def test_each_command_says_that_it_is_not_installed(trained, site, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder != str(site)])
    monkeypatch.setenv("PYTHONPATH", os.environ["PYTHONPATH"].replace(str(site), str(tmp_path)))
    commands = [
        ["train", RECIPE],
        ["train", trained / "recipe.yaml"],
        ["train", "tiny-mamba2", f"output={trained}"],
        ["train", "tiny-mamba2", f"init_from={trained}"],
        ["plan", RECIPE],
        ["generate", trained, "--prompt", "a"],
        ["evaluate", trained, "--data", RECIPE],
        ["convert", trained, tmp_path / "converted", "--to", "megatron"],
        ["run", scripts.EXAMPLES / "pretrain_stock.py", "--ssm-set", "layers.0=min_gru"],
    ]
    for words in commands:
        result = run_command(1, *words)
        assert result.returncode == 2 and "the layer kind 'min_gru' is not installed" in result.stderr, (words, result)
    assert (trained / "checkpoints/step-00000008").is_dir()
    with pytest.raises(UserError, match="'min_gru' is not installed"):
        load_recipe(RECIPE)
