"""The tuner's own timer, thread and generator on simulated cuda devices. Which candidate wins is not asserted."""

import os

import pytest
import torch

from ssm_megatron.ops.backends import choices
from ssm_megatron.ops.backends.triton import trials, tuning
from support.problems import conv_problem, norm_problem
from support.ranks import run_ranks


def _tune(cache):
    os.environ["XDG_CACHE_HOME"] = cache
    trials.CHECKED_DOCUMENTS, trials.TIMED_LENGTHS = (5, 1), (2, 2)
    tuning.INTERPRETED, tuning.FEWEST_TIMED_CHANNELS = False, 20
    policy, before = choices.configure(True), torch.cuda.get_rng_state()
    for problem in (norm_problem((3, 24)), conv_problem(1, 5)):
        problem.check(("triton", "cuda"))
    assert torch.equal(torch.cuda.get_rng_state(), before)

    torch.cuda.is_current_stream_capturing, tuning._Search = lambda: True, None
    norm_problem((3, 32)).check(("triton", "cuda"))
    return [(device.index, record) for (device, _), record in policy.used.items()]


@pytest.mark.slow
def test_ranks_tune_on_their_own_devices_and_never_in_a_capture(tmp_path):
    first, second = run_ranks(2, _tune, str(tmp_path), device="cuda")
    assert [index for index, _ in first + second] == [0, 0, 0, 1, 1, 1]
    assert [record for _, record in first] == [record for _, record in second]
    assert all(
        record.setting.startswith("simulated cuda device, Triton") and not record.rejected for _, record in first
    )
    assert len(list(tmp_path.rglob("*.json"))) == 2
