"""Choices of kernels across real ranks and restarts. The kernels are interpreted, and the tests supply the times."""

import contextlib
import json
import os
import shutil

import pytest
import torch.distributed as dist

from ssm_megatron.ops.backends import choices
from ssm_megatron.ops.backends.triton import trials, tuning
from ssm_megatron.ops.norm.triton import tiles as norm_tiles
from ssm_megatron.ops.ssd.triton import tiles
from ssm_megatron_launch.doctor.machine import cached_choices
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.job.preflight import plan_job
from ssm_megatron_launch.recipes import load_recipe
from ssm_megatron_launch.train.loop import train
from support.ranks import run_ranks
from support.targets import needs_interpreter

pytestmark = needs_interpreter

TINY = [
    "model={layers: [mamba2, hyena], hidden_size: 16, mamba2: {state_size: 8, head_dim: 8}}",
    *("data.sequence_length=8", "data.validation_fraction=0", "kernels={backend: triton, tuning: true}"),
    "training={global_batch_size: 2, micro_batch_size: 1}",
]


def _train(overrides, log, gpu, first_tile):
    """Each rank has an empty cache, and finds another tile of the norm the fastest. Returns its choices."""
    job, fastest = plan_job(load_recipe("tiny-mamba2", overrides, dist.get_world_size())), first_tile << dist.get_rank()
    os.environ["XDG_CACHE_HOME"] = f"{log}-cache-{dist.get_rank()}"
    forward = [{"TILE": tile, "BLOCK_C": 32} for tile in (2, 4, 8, 16, 32)]
    norm_tiles.norm_candidates = lambda width: {"forward": forward, "backward": forward[:1]}
    tiles.ssd_candidates = lambda own, real=tiles.ssd_candidates: {part: each[:1] for part, each in real(own).items()}
    trials.CHECKED_DOCUMENTS, trials.TIMED_LENGTHS, tuning.FEWEST_TIMED_CHANNELS = (5,), (2, 2), 1
    tuning.timer_for = lambda device: lambda work: 1 + (tuning._trial.choice.get("forward", {}).get("TILE") != fastest)
    tuning.setting_of = lambda device: gpu
    with open(log, "a") as file, contextlib.redirect_stdout(file):
        train(job)
    return {record.shape: record.choice for record in choices.policy().used.values()}


def _norm_tiles(chosen):
    """By shape. Any rank may be the first to post each, but all must then agree on it."""
    found = {(shape, own["forward"]["TILE"]) for rank in chosen for shape, own in rank.items() if "norm" in shape}
    assert len(found) == len(dict(found)) == 2
    return dict(found)


@pytest.mark.slow
def test_ranks_share_one_choice_and_a_resumed_run_keeps_it(tmp_path, monkeypatch):
    def start(steps, ranks, gpu, first_tile, *more):
        log, overrides = tmp_path / f"log-{steps}", [*TINY, f"output={tmp_path}/run", f"training.steps={steps}", *more]
        return run_ranks(ranks, _train, overrides, log, gpu, first_tile), log.read_text()

    def stored(step):
        return tmp_path / f"run/checkpoints/step-{step:08}/tuning.json"

    chosen, log = start(1, 4, "A", 4, "parallel.pipeline=2")
    first, shapes = _norm_tiles(chosen), {shape for rank in chosen for shape in rank}
    assert set(first.values()) <= {4, 8} and chosen[0] == chosen[1] and chosen[0].keys() != chosen[3].keys()
    assert [log.count(f"Kernels, chosen, for {shape}") for shape in shapes] == [1] * len(shapes)
    assert {record["shape"] for record in json.loads(stored(1).read_text())["records"]} == shapes
    pinned = shutil.copy(stored(1), tmp_path)

    chosen, log = start(2, 1, "A", 16)
    assert _norm_tiles(chosen) == first and log.count("as in the checkpoint") == len(shapes)
    assert not (tmp_path / "log-2-cache-0/ssm_megatron/tuning").exists()

    chosen, log = start(3, 1, "B", 16)
    assert set(_norm_tiles(chosen).values()) == {16} and "Kernels were chosen for A, and now for B" in log
    assert {record.setting for record in choices.loads(stored(3).read_text())} == {"A", "B"}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "log-3-cache-0"))
    assert "Kernels chosen for B\n" in cached_choices() and "forward TILE=16" in cached_choices()
    monkeypatch.undo()

    chosen, log = start(4, 1, "A", 16, f"kernels.tuning={pinned}", f"output={tmp_path}/another", "training.steps=1")
    assert _norm_tiles(chosen) == first and "Kernels, pinned" in log


@pytest.mark.parametrize(
    ("kernels", "words"),
    [
        ("{tuning: absent.json}", "kernels.tuning must be on, off"),
        ("{tuning: true, backend: torch}", "nothing to tune"),
    ],
)
def test_a_bad_setting_is_refused_before_the_start(tmp_path, kernels, words):
    with pytest.raises(UserError, match=words):
        plan_job(load_recipe("tiny-mamba2", [f"kernels={kernels}", f"output={tmp_path}"]))
