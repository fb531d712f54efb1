"""Conformance of `selective_scan`."""

import math

import pytest
import torch

from ssm_megatron import ops
from support.problems import assert_values, largest_allocation, selective_problem
from support.targets import every_target, fast_targets


@every_target
def test_each_state_element_has_its_own_rate(target):
    with torch.device(target.device):
        x, ones, A = torch.eye(12)[:1, :, None], torch.ones(1, 12, 2), -torch.tensor([[math.log(2), math.log(4)]])
    y, _ = ops.selective_scan(x, ones[..., :1], A, ones, ones, backend=target.backend)
    assert_values(y, [2.0**-t + 4.0**-t for t in range(12)])


@every_target
def test_neighbouring_channels_share_a_group(target):
    with torch.device(target.device):
        x, B = torch.tensor([[[1.0, 2, 3, 4]]]), torch.tensor([1.0, 10]).view(1, 1, 2, 1).requires_grad_()
    y, _ = ops.selective_scan(x, torch.ones_like(x), -x.new_ones(4, 1), B, torch.ones_like(B), backend=target.backend)
    y.sum().backward()
    assert_values(y, [1, 2, 30, 40])
    assert_values(B.grad, [3, 7])


@fast_targets
@pytest.mark.parametrize(("C", "G", "N", "length"), [(1, 1, 1, 1), (300, 1, 20, 17), (9, 3, 256, 15), (2, 1, 2, 300)])
def test_ordinary_shapes(target, C, G, N, length):
    selective_problem(1, length, C, G, N, dt_limit=(0.02, 0.4)).check(target)


@fast_targets
def test_huge_step_costs_later_tokens_nothing(target):
    problem = selective_problem(1, 140, extras=False)
    problem.tokens["dt"][:, 5], problem.tokens["x"][:, 5] = 1e7, 0
    problem.check(target)


def test_torch_backend_with_more_chunks_than_lanes():
    selective_problem(documents=[600, 3, 0, 280, 9], C=512, G=1, N=16).check(("torch", "cpu"))


def test_torch_backend_never_holds_every_state():
    length, C, N = 2048, 64, 64
    assert largest_allocation(selective_problem(1, length, C, 1, N)) <= length * C * N * 4 / 16
