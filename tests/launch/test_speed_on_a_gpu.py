"""What only a real GPU can show: torch.compile's kernels, the fused Adam, and torch's own count of waits."""

import contextlib
import shutil
import warnings

import pytest
import torch
import torch.distributed as dist

from ssm_megatron_launch.job.device import join_job
from ssm_megatron_launch.job.preflight import plan_job
from ssm_megatron_launch.recipes import load_recipe
from ssm_megatron_launch.train.loop import train
from ssm_megatron_launch.train.trainer import Trainer
from support.runs import metrics

pytestmark = pytest.mark.gpu

SMALL = ["model.layers=M-*-", "training.steps=6", "training.validation_samples=4", "checkpoint.every=3"]


@pytest.fixture
def run(tmp_path):
    """Trains in this process, so that a test's runs share their compiled kernels."""

    def train_into(name, *overrides):
        train(plan_job(load_recipe("tiny-hybrid", [*SMALL, f"output={tmp_path / name}", *overrides])))
        return metrics(tmp_path / name)

    join_job()
    yield train_into
    dist.destroy_process_group()


def test_the_switches_and_a_resume_leave_the_run_as_it_is(run, tmp_path):
    off = run("off", "training.precision=bf16", "speed={fused_loss: false, fused_activation: false}")
    on = ["training.precision=bf16", "speed={fused_loss: true, fused_activation: true}"]
    shutil.copytree(tmp_path / "off", tmp_path / "resumed")
    shutil.rmtree(tmp_path / "resumed/checkpoints/step-00000006")
    for found in (run("on", *on), run("resumed", *on)):
        for name, tolerance in (("loss", 2e-3), ("grad_norm", 2e-2)):
            assert [line[name] for line in found] == pytest.approx([line[name] for line in off], rel=tolerance)
        assert found[-1]["validation_loss"] == pytest.approx(off[-1]["validation_loss"], rel=2e-3)
    assert off[-1]["loss"] < off[0]["loss"] - 0.5


@contextlib.contextmanager
def _waits():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(("precision", "pack"), [("bf16", "false"), ("fp16", "true")])
def test_a_turn_of_the_loop_waits_at_most_three_times(run, monkeypatch, short_documents, precision, pack):
    step, starts = Trainer.step, []
    with _waits() as caught:
        monkeypatch.setattr(Trainer, "step", lambda *arguments: (starts.append(len(caught)), step(*arguments))[1])
        settings = [f"training.precision={precision}", f"data.pack={pack}", f"data.path={short_documents}"]
        run("run", *settings, "checkpoint.every=null")
    turn = [f"{w.filename}:{w.lineno}" for w in caught[starts[-2] : starts[-1]] if "synchroniz" in str(w.message)]
    assert 1 <= len(turn) <= 3, turn
