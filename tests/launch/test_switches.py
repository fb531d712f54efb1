"""The speed switches: when each is on, and that it leaves a run's numbers and checkpoints as they are."""

import functools
import os
import shutil
import sys
import sysconfig
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ssm_megatron import platforms
from ssm_megatron.mixers.base import Weights
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.job import switches
from ssm_megatron_launch.job.preflight import plan_job
from ssm_megatron_launch.recipes import load_recipe
from ssm_megatron_launch.train import trainer
from ssm_megatron_launch.train.loop import train
from support.ranks import run_ranks
from support.runs import MEASURED, QUICK, layout, metrics, stored_tensors

SMALL = [*QUICK, "model.hidden_size=32", "model.mamba2.head_dim=8", "model.mlp.size=32", "training.steps=4"]
SMALL += ["model.moe={experts: 3, size: 16, shared_size: 16}", "training.global_batch_size=4"]
OVERLAPPING = ["training.precision=bf16", *layout(tensor=2, sequence=True)]
ENGINE = "ssm_megatron.mcore.options.has_transformer_engine"


def recipe(*overrides, ranks=None):
    return load_recipe("tiny-hybrid", [*SMALL, *overrides], ranks)


@pytest.mark.parametrize(
    ("switch", "overrides", "cause"),
    [
        ("overlap_gather", [], "there is nothing to gather"),
        ("overlap_tensor", [], "parallel.tensor is 1"),
        ("overlap_tensor", OVERLAPPING, "there is no GPU"),
        ("fused_loss", [], "there is no GPU"),
        ("fused_activation", ["model.mlp.activation=geglu"], "no mlp or moe layer has the activation swiglu or relu2"),
        ("grouped_gemm", [], "the model has no moe layer"),
        ("grouped_gemm", ["model.layers=ME"], "there is no GPU"),
    ],
)
def test_a_switch_that_cannot_be_had_is_refused_before_any_rank_starts(tmp_path, monkeypatch, switch, overrides, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match=rf"speed\.{switch} is true, but {cause}"):
        plan_job(recipe(f"output={tmp_path}", f"speed.{switch}=true", *overrides))


@pytest.fixture
def well_equipped(monkeypatch, tmp_path):
    """The answers of a machine that can have every switch."""
    binary = mock.Mock(ubuf_built_with_mpi=lambda: False, device_supports_multicast=lambda: True)
    monkeypatch.setitem(sys.modules, "transformer_engine_torch", binary)
    monkeypatch.setattr(ENGINE, lambda: True)
    monkeypatch.setattr(platforms, "current", lambda: platforms.CUDA)
    monkeypatch.setattr(type(platforms.CUDA), "local_device", lambda _: torch.device("cpu"))  # where ranks agree
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    (tmp_path / "Python.h").touch()
    monkeypatch.setitem(sysconfig.get_config_vars(), "INCLUDEPY", str(tmp_path))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    variables = {"CUDA_DEVICE_MAX_CONNECTIONS": "1", "CC": sys.executable}
    variables |= dict.fromkeys(("TRITON_INTERPRET", "TORCHDYNAMO_DISABLE", "UB_SKIPMC"), "0")
    with mock.patch.dict(os.environ, variables), torch._dynamo.config.patch(disable=False):
        yield binary
    dist.destroy_process_group()


def chosen(*overrides):
    return switches.choose_switches(recipe("model.layers=M-*E", *OVERLAPPING, *layout(context=2), *overrides))


@pytest.mark.parametrize(
    ("change", "lost", "cause"),
    [
        ("speed.fused_loss=false", "fused_loss", "turned off in the recipe"),
        ("kernels.deterministic=true", "overlap_tensor fused_loss fused_activation", "kernels.deterministic"),
        ("kernels.transformer_engine=false", "overlap_tensor grouped_gemm", "kernels.transformer_engine is false"),
        ("training.precision=fp16", "overlap_tensor", "not bf16"),
        ("model.hidden_size=48 model.mamba2.head_dim=8", "overlap_tensor", "not a multiple of 32"),
        ("data.pack=true parallel.context_layout=zigzag_per_document", "overlap_tensor", "its own length"),
        ("LOCAL_WORLD_SIZE=1", "overlap_tensor", "spans nodes"),
        ("CUDA_DEVICE_MAX_CONNECTIONS=8", "overlap_tensor", "CUDA_DEVICE_MAX_CONNECTIONS"),
        ("TORCHDYNAMO_DISABLE=1", "fused_loss fused_activation", "torch.compile is disabled"),
        ("TRITON_INTERPRET=1", "fused_loss fused_activation", "interpreter"),
        ("CC=/absent", "fused_loss fused_activation", "Installing a C compiler would add fused_loss and fused_act"),
    ],
)
def test_each_obstacle_turns_off_its_own_switches_and_is_named(well_equipped, change, lost, cause):
    assert not chosen().off
    if change[0].isupper():
        os.environ.update([change.split("=")])
    found = chosen(*([] if change[0].isupper() else change.split()))
    assert list(found.off) == lost.split() and cause in found.describe()


def test_an_install_is_suggested_only_for_what_it_would_gain(well_equipped, monkeypatch):
    well_equipped.device_supports_multicast = lambda: False
    assert "no multicast" in chosen().describe()
    os.environ["UB_SKIPMC"] = "1"
    assert not chosen().off
    monkeypatch.setattr(ENGINE, lambda: False)
    on = "Speed switches on: overlap_gather, fused_loss, fused_activation."
    assert chosen().describe() == f"{on} Installing Transformer Engine would add overlap_tensor and grouped_gemm."
    dense = chosen("model.layers=M-", "parallel.sequence=false")
    assert dense.describe() == f"{on} No overlap_tensor: parallel.sequence is false."


def _with_one_compiler():
    platforms.CPU.speed_switches = platforms.CUDA.speed_switches
    switches.compiler_obstacle = lambda: switches.Obstacle("rank 1 has none") if dist.get_rank() else None
    with pytest.raises(UserError, match="fused_loss is true, but rank 1 has none"):
        switches.choose_switches(recipe("speed.fused_loss=true", ranks=2))
    return switches.choose_switches(recipe(ranks=2)).on


def test_ranks_that_differ_choose_alike():
    assert run_ranks(2, _with_one_compiler) == [("overlap_gather",)] * 2


def _train_in_small_buckets(*runs):
    """Each parameter is gathered alone, and the mixers read their children's weights without calling them."""
    trainer.DistributedDataParallelConfig = functools.partial(trainer.DistributedDataParallelConfig, bucket_size=1)
    Weights.__call__ = Weights.forward
    warnings.filterwarnings("error", "The next bucket's parameter all-gather")
    for overrides in runs:
        train(plan_job(recipe(*overrides, ranks=dist.get_world_size())))


@pytest.mark.slow
@pytest.mark.each_megatron(thorough=True)
def test_the_overlapped_gather_changes_no_bit(tmp_path):
    settings = ["model.layers=MYS*E-", "training.precision=fp16", "training.recompute=true", *layout(pipeline=2)]
    settings += ["training.steps=5", "training.validate_every=3", "checkpoint={every: 2, keep: null}"]
    off, on, resumed = (tmp_path / name for name in ("off", "on", "resumed"))
    runs = [[*settings, f"output={folder}", f"speed.overlap_gather={folder != off}"] for folder in (off, on, resumed)]
    run_ranks(4, _train_in_small_buckets, runs[0])
    shutil.copytree(off, resumed, ignore=shutil.ignore_patterns("step-00000004", "step-00000005"))
    run_ranks(4, _train_in_small_buckets, *runs[1:])

    def numbers(folder):
        return [{name: line[name] for name in line.keys() - MEASURED} for line in metrics(folder)]

    assert numbers(on) == numbers(resumed) == numbers(off)
    assert sum(line["grad_norm"] is not None for line in numbers(off)) >= 3
    for step in ("checkpoints/step-00000004", "checkpoints/step-00000005"):
        for folder in (on, resumed):
            torch.testing.assert_close(stored_tensors(folder / step), stored_tensors(off / step), rtol=0, atol=0)
