"""Conformance of `ssd`."""

import math

import pytest
import torch

from ssm_megatron import ops
from support.problems import TOLERANCE, assert_values, largest_allocation, relative_error, ssd_problem, unit_scan
from support.targets import every_target, fast_targets, triton_targets


@every_target
def test_neighbouring_heads_share_a_group(target):
    with torch.device(target.device):
        x, B = torch.tensor([1.0, 2, 3, 4]).view(1, 1, 4, 1), torch.tensor([1.0, 10]).view(1, 1, 2, 1).requires_grad_()
        dt, A = torch.ones(1, 1, 4), -torch.ones(4)
    y, _ = ops.ssd(x, dt, A, B, torch.ones_like(B), backend=target.backend)
    y.sum().backward()
    assert_values(y, [1, 2, 30, 40])
    assert_values(B.grad, [3, 7])


@every_target
@pytest.mark.parametrize("chunk_size", [None, 1, 2, 5, 12, 256])
def test_impulse_halves_across_chunks(target, chunk_size):
    y, _ = unit_scan(torch.eye(12, device=target.device)[:1], chunk_size=chunk_size, backend=target.backend)
    assert_values(y, [2.0**-t for t in range(12)])


@fast_targets
@pytest.mark.parametrize("chunk_size", [23, 100])
@pytest.mark.parametrize("documents", [None, [150, 3, 0, 101]], ids=["rows", "packed"])
def test_chunk_size_changes_no_result(target, chunk_size, documents):
    ssd_problem(length=210, H=2, G=1, documents=documents, chunk_size=chunk_size, seed=1).check(target)


@fast_targets
@pytest.mark.parametrize(
    ("H", "G", "P", "N", "length"),
    [(1, 1, 16, 1, 1), (2, 2, 24, 20, 63), (3, 1, 80, 20, 65), (2, 1, 16, 256, 65), (6, 3, 1, 3, 64), (2, 2, 80, 1, 9)],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_ordinary_shapes(target, H, G, P, N, length, dtype):
    ssd_problem(2, length, H, P, G, N, chunk_size=64, seed=1).check(target, dtype)


@every_target
@pytest.mark.parametrize(
    ("limit", "steps", "slopes"),
    [(None, [6.14419e-6, 2.126928], [6.14417e-6, 0.880797]), ((0.01, 0.5), [0.01, 0.5], [0, 0])],
)
def test_dt_is_clamped_only_by_dt_limit(target, limit, steps, slopes):
    with torch.device(target.device):
        dt, ones, A = torch.tensor([[[-12.0, 2]]], requires_grad=True), torch.ones(1, 1, 2, 1), -torch.ones(2)
    y, _ = ops.ssd(ones, dt, A, ones, ones, dt_softplus=True, dt_limit=limit, backend=target.backend)
    y.sum().backward()
    assert_values(y, steps)
    assert_values(dt.grad, slopes)


@fast_targets
def test_dt_limit_on_random_steps(target):
    ssd_problem(dt_limit=(0.05, 0.3)).check(target)
    ssd_problem(dt_limit=(0.1, math.inf), extras=False).check(target)


@fast_targets
def test_fast_decay_keeps_gradients_finite(target):
    problem = ssd_problem(length=64, extras=False)
    problem.tokens["dt"].fill_(1)
    problem.shared["A"].fill_(-16)
    problem.check(target)


@fast_targets
@pytest.mark.parametrize("huge", [[5], [64], list(range(3, 40))], ids=["one", "at-a-chunk-start", "many"])
def test_huge_steps_cost_later_tokens_nothing(target, huge):
    problem = ssd_problem(length=140, extras=False, chunk_size=64)
    problem.tokens["dt"][:, huge] = 1e7
    problem.check(target)
    # With nothing written at those tokens, their size cannot hide an error in the others.
    problem.tokens["x"][:, huge] = 0
    problem = problem.rounded(torch.float32)
    found, truth = problem.check(target), problem.truth()
    assert relative_error(found["d_x"][:, huge[-1] + 1 :], truth["d_x"][:, huge[-1] + 1 :]) < 1e-4


@triton_targets
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_paths_that_cross_whole_tiles(target, dtype):
    """Each head forgets at its own pace. Their gradients differ too much in size to be judged together."""
    problem = ssd_problem(1, 400 if dtype == torch.bfloat16 else 200, 4, 16, 1, 16, extras=False, chunk_size=512)
    problem.shared["A"] = -torch.tensor([0.002, 0.2, 0.5, 2]) / problem.tokens["dt"].mean()
    problem.tokens["dt"][:, 70, 0] = 1e3
    problem = problem.rounded(dtype)
    found, truth = problem.check(target, dtype), problem.truth()
    for head in range(4):
        assert relative_error(found["d_dt"][..., head], truth["d_dt"][..., head]) < TOLERANCE[dtype], head


@every_target
def test_state_is_float32_for_narrow_inputs(target):
    problem = ssd_problem().rounded(torch.bfloat16)
    problem.shared = {name: t.bfloat16() for name, t in problem.shared.items()}
    assert problem.solve(*target)["leaving"].dtype == torch.float32


def test_torch_backend_saves_only_its_inputs():
    problem = ssd_problem(length=500, states=False).rounded(torch.float32)
    tensors = {name: t.requires_grad_() for name, t in (problem.tokens | problem.shared).items()}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()) or t, lambda t: t):
        ops.ssd(**tensors, **problem.options, backend="torch")
    assert set(saved) == {t.data_ptr() for t in tensors.values()}


def test_torch_backend_memory_is_linear_in_length():
    short, long = (largest_allocation(ssd_problem(1, length, 2, 8, 1, 8)) for length in (2048, 16384))
    assert long <= 8 * short


def test_torch_backend_never_copies_b_for_each_head():
    length, H, N = 512, 32, 256
    assert largest_allocation(ssd_problem(1, length, H, 2, 1, N)) <= length * H * N * 4 / 8


def test_torch_backend_memory_is_linear_for_skewed_packing():
    short, long = (largest_allocation(ssd_problem(H=2, G=1, documents=[2] * n + [2 * n])) for n in (256, 1024))
    assert long <= 4.5 * short
