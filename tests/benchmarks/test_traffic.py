"""The kernels' budgets of bytes, launches and programs. They are counted, so they hold on any machine."""

from functools import partial

import pytest
import torch
import triton
import triton.language as tl

from benchmarks.traffic import scan
from benchmarks.traffic.meter import Launch, metered
from benchmarks.traffic.mixer import between_projections
from ssm_megatron.mixers import Mamba1, Mamba1Config, Mamba2, Mamba2Config
from ssm_megatron.ops.backends.triton.platform import INTERPRETED
from ssm_megatron.ops.ssd.triton import tiles

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="the counts come from the interpreter")


@triton.jit
def _sum_twice(x, total):
    index = tl.arange(0, 16)
    tl.atomic_add(total + index, (tl.load(x + index, index < 10, 0) + tl.load(x + index, index < 12, 0)).to(tl.float32))


def test_the_meter_on_known_work():
    x = torch.ones(16, dtype=torch.float16)
    with metered() as meter:
        total = torch.empty(4, 4).zero_()
        _sum_twice[(3,)](x, total.view(16))
        x.expand(5, 16).float()
    assert meter.launches == [Launch("zero_", 64), Launch("_sum_twice", 24 + 2 * 64, 3), Launch("_to_copy", 32 + 320)]
    assert (meter.held, meter.peak) == (64, 64 + 320)


@pytest.mark.slow
@pytest.mark.thorough
def test_bytes_with_short_chunks(monkeypatch):
    monkeypatch.setattr(tiles, "ssd_splits", lambda spans, members: 1)  # as for a long sequence
    counted = scan.count(partial(scan.ours, 512), 1024)
    assert 2 < counted.ratio("forward") <= 2.5
    assert 4 < counted.ratio("backward") <= 5  # a state for each span, and its gradient, pass through memory


def test_launches_and_programs_on_one_rank_of_a_long_sequence():
    with scan.without_running():
        launches = scan.count(scan.ours, 32768, device="meta").launches
    assert (len(launches["forward"]), len(launches["backward"])) == (4, 10)
    assert min(launch.programs for own in launches.values() for launch in own if launch.programs is not None) >= 256


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("norm", ["after_gate", "before_gate", "off"])
def test_mamba2_copies_nothing_between_its_projections(rows, norm):
    with torch.device("meta"):
        mixer = Mamba2(2048, Mamba2Config(state_size=128, head_dim=64, groups=2, norm=norm), backend="triton")
    launches, size = between_projections(mixer.bfloat16(), 65536, rows)
    assert [own for own in launches if own.moved > size / 100 and own.name != "sum"] == []
    assert sum(own.moved for own in launches if own.name == "sum") < size / 50


def test_mamba1_does_not_join_its_projections_gradient():
    with torch.device("meta"):
        mixer = Mamba1(2048, Mamba1Config(), backend="triton")
    launches, size = between_projections(mixer.bfloat16(), 8192, 2)
    assert not [own for own in launches if own.moved > size / 10 and own.name in ("cat", "copy_", "clone")]
