"""Runs Megatron scripts under `run`, on forked ranks."""

import contextlib
import io
import os
import re
from pathlib import Path

import pytest
import torch.distributed as dist

from ssm_megatron_launch.train.script import run_script
from support.ranks import run_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"
_SIZES = {"tp": "tensor-model-parallel", "cp": "context-parallel", "pp": "pipeline-model-parallel"}


def figures(log):
    """The loss and gradient norm of each iteration."""
    return [tuple(map(float, pair)) for pair in re.findall(r"lm loss: (\S+) .*?grad norm: (\S+)", log)]


def _printed(script, words):
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    with contextlib.redirect_stdout(io.StringIO()) as log:
        run_script(str(script), words)
    return log.getvalue()


def train(flags="", script=EXAMPLES / "pretrain_stock.py", device="cpu", transformer_engine=False, **sizes):
    words, ranks = flags.split(), 1
    for name, size in sizes.items():
        words += [f"--{_SIZES[name]}-size", str(size)]
        ranks *= size
    return figures(run_ranks(ranks, _printed, script, words, device=device, transformer_engine=transformer_engine)[-1])


def assert_same_figures(found, expected, tolerance=1e-4):
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(found, expected, strict=True):
        assert ours == pytest.approx(theirs, rel=0, abs=tolerance)
