"""Conformance of `mamba3`, beyond what holds for every sequence operator."""

import math

import pytest
import torch
import torch.distributed as dist

from benchmarks.compiled.candidates import each_candidate
from ssm_megatron import ops
from ssm_megatron.ops.mamba3.triton import tiles
from ssm_megatron.parallel import ContextParallel
from support.problems import TOLERANCE, assert_agree, assert_values, mamba3_problem, ssd_problem
from support.ranks import run_ranks
from support.sharded import LAYOUTS, check_sharded
from support.targets import every_target, fast_targets, triton_targets


@every_target
def test_an_impulse_is_shared_between_two_steps_and_then_turns(target):
    """A quarter of it is written at once and the rest a step later. Each step halves it and turns it by 90 degrees."""
    ones, x = torch.ones(1, 5, 1, device=target.device), torch.eye(5, device=target.device)[:1, :, None, None]
    B, C = (ones[..., None] * ones.new_tensor(pair) for pair in ([1, 0], [1, 10]))
    y, _ = ops.mamba3(x, ones, -math.log(2) * ones, B, C, ones / 4, math.pi / 2 * ones, backend=target.backend)
    assert_values(y, [1 / 4, -10 / 2, -1 / 4, 10 / 8, 1 / 16])


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "dtype"), [(None, torch.bfloat16), (4, torch.bfloat16), (None, torch.float32)])
def test_every_candidate_on_a_gpu(ranks, dtype):
    problem = mamba3_problem(H=16, P=64, G=2, N=128, F=32, R=ranks, documents=[3000, 1, 1191]).rounded(dtype)
    truth = problem.rounded(torch.float64).solve("torch", "cuda")
    each_candidate(lambda _: assert_agree(problem.solve("triton", "cuda"), truth, TOLERANCE[dtype]))


def test_without_trapezoid_and_angles_it_is_ssd():
    problem = ssd_problem(length=9, extras=False, states=False)
    x, dt, B, C, A = *problem.tokens.values(), problem.shared["A"]
    y, _ = ops.mamba3(x, dt, A.expand_as(dt), B, C, torch.ones_like(dt), 0 * dt[..., :1], backend="reference")
    assert_agree({"y": y}, {"y": problem.truth()["y"]}, 1e-12)


@fast_targets
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ({"R": 3, "H": 1, "P": 40, "N": 5, "F": 2, "documents": [23], "chunk_size": 20}, torch.float32),
        ({"R": 16, "H": 1, "P": 1, "N": 2, "F": 1, "documents": [5], "states": False, "extras": False}, torch.float32),
        ({"R": 4, "H": 2, "G": 2, "N": 40, "F": 19, "documents": [19]}, torch.bfloat16),
        ({"H": 1, "N": 130, "F": 3, "documents": [34], "chunk_size": 1}, torch.float16),
    ],
    ids=str,
)
def test_ranks_and_ragged_shapes(target, shape, dtype):
    mamba3_problem(**shape).check(target, dtype)


@triton_targets
def test_splits_sum_a_groups_gradients(target, monkeypatch):
    monkeypatch.setattr(tiles, "mamba3_splits", lambda programs, heads: 2)
    mamba3_problem(1, 3, H=6, G=2, R=2, states=False).check(target)


@fast_targets
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_huge_steps_leave_later_tokens_accurate(target, dtype):
    """They decay by thousands, and turn by thousands of radians."""
    problem = mamba3_problem(1, 40, H=1, states=False, extras=False)
    problem.tokens["dt"][:, 3:20], problem.tokens["x"][:, 2:20] = 1e4, 0
    problem = problem.rounded(dtype)
    found, truth = problem.solve(*target), problem.truth()
    assert found["y"].isfinite().all()
    assert_agree(*({name: t[:, 20:] for name, t in own.items()} for own in (found, truth)), TOLERANCE[dtype])


def test_late_tokens_are_as_accurate_as_early_ones():
    """The angles add up to 100,000 radians, where float32 has steps of 0.008."""
    problem = mamba3_problem(1, 2**15, H=1, P=2, N=2, F=1, states=False, extras=False)
    problem.tokens["dt"] += 1
    problem.tokens["angles"] = 3 + problem.tokens["angles"] / 10
    problem = problem.rounded(torch.float32)
    assert_agree(problem.solve("torch"), problem.rounded(torch.float64).solve("torch"), 1e-5)


@fast_targets
def test_a_token_changes_no_earlier_output(target):
    """Its share of the token before is folded into that token's weight, which must not reach that token's output."""
    problem = mamba3_problem(1, 9, H=1, R=2, states=False).rounded(torch.bfloat16)

    def earlier():
        tensors = {name: t.to(target.device) for name, t in (problem.tokens | problem.shared).items()}
        return ops.mamba3(**tensors, backend=target.backend)[0][:, :6]

    before = earlier()
    problem.tokens["dt"][:, 6] = 1e4
    assert torch.equal(earlier(), before)


def _ranks_in_every_layout():
    unit = 2 * dist.get_world_size()
    mask = (torch.arange(4 * unit) >= 1) & (torch.arange(4 * unit) < 3 * unit - 1)
    for layout in LAYOUTS:
        check_sharded(mamba3_problem(H=3, P=5, R=3, documents=[unit, 0, 3 * unit], mask=mask[None]), layout, "torch")
    check_sharded(mamba3_problem(1, unit, R=2, states=False), "zigzag", "torch")  # segments of one token

    sent, original = [], dist.all_to_all_single
    dist.all_to_all_single = lambda output, rows, *rest, **options: (
        sent[-1].append(rows.numel()),
        original(output, rows, *rest, **options),
    )[1]
    for length in (4, 64):
        sent.append([])
        problem = mamba3_problem(1, length, states=False)
        problem.with_options(cp=ContextParallel(dist.group.WORLD, "zigzag")).solve("torch")
    return sent


@pytest.mark.slow
def test_context_parallelism_is_one_halo_and_one_state_scan():
    for short, long in run_ranks(3, _ranks_in_every_layout):
        assert short == long and len(short) == 2 * (1 + 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"angles": torch.ones(2, 37, 5)}, "F=5 angles turn 10 columns, but there are N=8"),
        ({"A": torch.ones(2)}, r"A must be \[B=2, L=37, H=2\]"),
        ({"B": torch.ones(2, 37, 2, 1, 8)}, r"B must be \[B=2, L=37, G, N\]"),
        ({"state": torch.ones(2, 2, 4, 8)}, r"state must be \[S=2, H=2, PN\+R\(P\+N\)=44\]"),
        (mamba3_problem(R=17).tokens | {"B_bias": None, "C_bias": None}, "at most 16 ranks, not R=17"),
    ],
    ids=["angles", "A", "B", "state", "ranks"],
)
def test_bad_arguments_are_named(changes, message):
    problem = mamba3_problem()
    with pytest.raises(ValueError, match=message):
        ops.mamba3(**problem.tokens | problem.shared | changes)
