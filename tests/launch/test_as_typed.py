"""Values as people type them, and environments as schedulers and containers leave them."""

import os

import pytest
from typer.testing import CliRunner

from soak._jobs import run_job
from ssm_megatron_launch import load_model
from ssm_megatron_launch.cli import app
from ssm_megatron_launch.cluster.environment import job_rank
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.job.preflight import plan_job
from ssm_megatron_launch.recipes import dump_recipe, load_recipe
from support.ranks import run_ranks

ADDRESS = "MASTER_ADDR=127.0.0.1 MASTER_PORT=29500"
HALVES = ["WORLD_SIZE=2", "RANK=0", "RANK=0 WORLD_SIZE=1", "RANK=-1 LOCAL_RANK=-1", "RANK= LOCAL_WORLD_SIZE=", ADDRESS]


@pytest.fixture
def set_environment():
    before = dict(os.environ)
    yield lambda words: os.environ.update(word.split("=") for word in words.split())
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    stray = {"RANK": "0", "LOCAL_WORLD_SIZE": ""}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in stray.items():
            patch.setenv(name, value)
        run_job(folder := tmp_path_factory.mktemp("run"), ["training.steps=1"])
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("words", HALVES)
def test_half_an_environment_runs_alone(trained, set_environment, words):
    set_environment(words)
    load_model(trained).close()
    result = CliRunner().invoke(app, ["generate", str(trained), "--tokens=1", "--max-new-tokens=1"])
    assert result.exit_code == 0, result.exception


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("RANK=1", "RANK=1, but a job also needs WORLD_SIZE and MASTER_ADDR and MASTER_PORT"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1", "RANK=0 and WORLD_SIZE=2, but a job also needs MASTER_PORT"),
        (f"RANK=2 WORLD_SIZE=2 {ADDRESS}", "RANK the smaller"),
        (f"RANK=first WORLD_SIZE=2 {ADDRESS}", "must be numbers"),
        (f"RANK=0 WORLD_SIZE=2 {ADDRESS} MASTER_PORT=http", "MASTER_PORT=http is not a port"),
        (f"RANK=0 WORLD_SIZE=2 {ADDRESS} LOCAL_RANK=", "LOCAL_RANK= is not a number"),
    ],
)
def test_a_broken_job_stops_only_the_commands_that_would_join_it(set_environment, tmp_path, words, message):
    set_environment(words)
    for command in ("train", "generate", "evaluate", "doctor"):
        error = CliRunner().invoke(app, [command]).exception
        assert isinstance(error, UserError) and message in str(error) and "unset RANK to run alone" in str(error)
    assert "RANK" not in str(CliRunner().invoke(app, ["report", str(tmp_path)]).exception)


def test_a_whole_job_is_joined(set_environment):
    set_environment(f"RANK=1 WORLD_SIZE=2 {ADDRESS}")
    assert job_rank() == (1, 2)


def _plan_on_eight_devices(output):
    recipe = load_recipe("tiny-mamba2", [f"output={output}", "kernels.backend=torch"])
    os.environ["LOCAL_RANK"] = "8"
    with pytest.raises(UserError, match="LOCAL_RANK=8 chooses the GPU, and this process sees only 8"):
        plan_job(recipe)
    os.environ.update(word.split("=") for word in f"RANK=8 LOCAL_RANK=0 WORLD_SIZE=16 {ADDRESS}".split())
    return plan_job(recipe.replaced(parallel={"data": 16})).start


@pytest.mark.slow
def test_a_rank_needs_only_its_own_device(tmp_path):
    assert run_ranks(1, _plan_on_eight_devices, tmp_path, device="cuda") == [0]


@pytest.mark.parametrize("word", ["null", "None", "NULL"])
def test_null_unsets_a_text(tmp_path, word):
    plain = load_recipe("tiny-mamba2", ["output=a"])
    assert load_recipe("tiny-mamba2", ["output=a", f"init_from={word}", f"data.eod_token={word}"]) == plain
    (path := tmp_path / "a.yaml").write_text(f"base: tiny-mamba2\noutput: a\ninit_from: {word}")
    assert load_recipe(path) == plain


@pytest.mark.parametrize("text", ["[SEP]", "{end}", "<|im_end|>", "</s>", "#", "*", "true", "1.10", "a: b", "[x"])
def test_a_text_on_the_command_line_is_taken_as_typed(tmp_path, text):
    recipe = load_recipe("tiny-mamba2", [f"{key}={text}" for key in ("output", "data.eod_token", "data.text_key")])
    assert recipe.output == recipe.data.eod_token == recipe.data.text_key == text
    (path := tmp_path / "recipe.yaml").write_text(dump_recipe(recipe))
    assert load_recipe(path) == recipe


def test_what_cannot_be_meant_says_how_to_write_it(tmp_path):
    (path := tmp_path / "a.yaml").write_text("base: tiny-mamba2\ndata:\n  eod_token: [SEP]")
    with pytest.raises(UserError, match=r"line 3: data.eod_token takes one text; put quotes around"):
        load_recipe(path)
    with pytest.raises(UserError, match=r"init_from: .* at least 1 character"):  # as from an unset shell variable
        load_recipe("tiny-mamba2", ["init_from="])
