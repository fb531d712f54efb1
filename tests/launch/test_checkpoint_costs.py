"""A rank handles only its share of a checkpoint, a conversion a few tensors, and a loaded model draws nothing."""

import shutil
from pathlib import Path

import pytest

from benchmarks.checkpoints.converting import converting
from benchmarks.checkpoints.drawing import Draws
from benchmarks.checkpoints.shares import resuming, saving, worst_in_shares
from soak._jobs import assert_identical
from ssm_megatron.mixers.registry import BUILT_IN
from ssm_megatron_launch import load_model
from ssm_megatron_launch.job.groups import megatron_groups
from ssm_megatron_launch.job.preflight import plan_job
from ssm_megatron_launch.recipes import load_recipe
from ssm_megatron_launch.train.loop import train
from ssm_megatron_launch.train.resuming import trainer_for
from support.ranks import run_ranks
from support.runs import QUICK

pytestmark = pytest.mark.slow
on_linux = pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's count of peak memory")


def _save_and_resume(run):
    return saving(run, []), resuming(run, [])


@on_linux
@pytest.mark.parametrize("ranks", [4, 8])
@pytest.mark.thorough("8")
def test_a_rank_holds_writes_hashes_and_reads_its_share(tmp_path, ranks):
    by_rank = run_ranks(ranks, _save_and_resume, run := tmp_path / "run")
    saved, resumed = (worst_in_shares(costs, run) for costs in zip(*by_rank, strict=True))
    print(saved, resumed)
    assert all(0.9 < cost < 1.5 for cost in (saved.held, saved.written, saved.hashed, resumed.hashed, resumed.read))
    assert saved.read < 0.1 and resumed.held < 1.5


@on_linux
def test_a_conversion_holds_a_few_tensors_and_not_a_layer(tmp_path):
    (memory,) = run_ranks(1, converting, tmp_path, 512, 32)
    print(memory)
    assert max(memory.to_hf, memory.to_megatron) < 8 * memory.largest_tensor < memory.largest_layer


# Under `deterministic`, torch fills new memory with NaN, so a value that is neither drawn nor loaded shows.
EVERY_KIND = [f"model={{layers: [{', '.join(BUILT_IN)}], hidden_size: 64, tie_embeddings: false}}"]
EVERY_KIND += ["model.prediction={layers: M-}", "model.moe={experts: 2, size: 8, shared_size: 8, shared_gate: true}"]
EVERY_KIND += ["training={steps: 2, global_batch_size: 2, validation_samples: 2}", "data.sequence_length=8"]
EVERY_KIND += ["checkpoint.every=1", "kernels={backend: torch, deterministic: true}"]


def _draws(folder):
    def job(name, *more):
        return plan_job(load_recipe("tiny-mamba2", [*QUICK, *EVERY_KIND, f"output={folder / name}", *more]))

    train(job("whole"))
    shutil.rmtree(shutil.copytree(folder / "whole", folder / "resumed") / "checkpoints/step-00000002")
    counts = {}
    for name, own in {
        "new": job("new"),
        "resumed": job("resumed"),
        "child": job("child", f"init_from={folder}/whole"),
    }.items():
        with megatron_groups(own.recipe), Draws() as draws:
            trainer_for(own)
        counts[name] = draws.count
    train(job("resumed"))
    with Draws() as draws, load_model(folder / "whole") as model:
        assert all(parameter.isfinite().all() for parameter in model.module.parameters())
    return counts | {"loaded": draws.count}


@pytest.mark.each_megatron
@pytest.mark.parametrize("machine", [{}, {"device": "cuda", "transformer_engine": True}], ids=["cpu", "engine"])
@pytest.mark.thorough("engine")
def test_weights_that_are_about_to_be_loaded_are_not_drawn(tmp_path, machine):
    (counts,) = run_ranks(1, _draws, tmp_path, **machine)
    assert counts.pop("new") > 10**5
    assert counts == {"resumed": 0, "child": 0, "loaded": 0}
    assert_identical(tmp_path / "resumed", tmp_path / "whole")
