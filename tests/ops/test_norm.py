"""Conformance of `gated_rms_norm`, on one rank and across tensor-parallel ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from ssm_megatron import ops
from support.problems import Problem, assert_agree, norm_problem
from support.ranks import run_ranks
from support.targets import cpu_backends, every_dtype, every_target, fast_targets

VALUES = [1.0, 7, 10, 70]
NORMED = {2: [0.2, 1.4, 0.2, 1.4], 4: [0.028, 0.197, 0.281, 1.970]}
FIRST_OUTPUTS_GRADIENT = [0.196, -0.028, 0, 0]


def assert_near(found, expected):
    torch.testing.assert_close(found.detach().cpu(), torch.tensor(expected), rtol=0, atol=5e-4)


@every_target
def test_groups_are_normalised_apart(target):
    x = torch.tensor(VALUES, device=target.device, requires_grad=True)
    assert_near(ops.gated_rms_norm(x, torch.ones_like(x), eps=0, backend=target.backend), NORMED[4])
    y = ops.gated_rms_norm(x, torch.ones_like(x), eps=0, group_size=2, backend=target.backend)
    y[0].backward()
    assert_near(y, NORMED[2])
    assert_near(x.grad, FIRST_OUTPUTS_GRADIENT)


def test_reference_matches_rms_norm():
    problem = norm_problem()
    x, z, weight, bias = (problem.tokens | problem.shared).values()
    torch.testing.assert_close(problem.truth()["y"], F.rms_norm(x * F.silu(z), [24], weight, 1e-5) + bias)
    gate_last = problem.with_options(norm_before_gate=True).truth()["y"]
    torch.testing.assert_close(gate_last, (F.rms_norm(x, [24], weight, 1e-5) + bias) * F.silu(z))


@fast_targets
@every_dtype
@pytest.mark.parametrize("group_size", [None, 6])
@pytest.mark.parametrize(
    "variant", [{}, {"norm_before_gate": True}, {"norm_before_gate": True, "bias": False}, {"gate": False}], ids=str
)
def test_matches_float64(target, dtype, group_size, variant):
    norm_problem(group_size=group_size, eps=0.01, **variant).check(target, dtype)


@fast_targets
@pytest.mark.parametrize(
    ("shape", "group_size"), [((0, 8), 4), ((5, 5120), None), ((18, 32 * 1030), 1030), ((7,), None)]
)
def test_ordinary_shapes(target, shape, group_size):
    norm_problem(shape, group_size=group_size).check(target)


@fast_targets
def test_any_strides(target):
    problem = norm_problem((6, 8, 8)).rounded(torch.float32)
    problem.tokens = {"x": problem.tokens["x"].mT, "z": problem.tokens["z"].repeat(1, 1, 2)[..., 3:11]}
    problem.check(target)


def _groups_span_ranks(backend):
    rank, ranks = dist.get_rank(), dist.get_world_size()

    def mine(tensor):
        return tensor.chunk(ranks, -1)[rank]

    for group_size, expected in NORMED.items():
        x = mine(torch.tensor(VALUES)).requires_grad_()
        group = dist.group.WORLD if group_size > len(x) else None
        y = ops.gated_rms_norm(x, torch.ones_like(x), eps=0, group_size=group_size, tp_group=group, backend=backend)
        assert_near(y, mine(torch.tensor(expected)).tolist())
        if group_size == 2:
            y.backward(mine(torch.tensor([1.0, 0, 0, 0])))
            assert_near(x.grad, mine(torch.tensor(FIRST_OUTPUTS_GRADIENT)).tolist())

    for group_size in (None, 48 // ranks):
        for gate_last in (False, True):
            whole = norm_problem(group_size=group_size, norm_before_gate=gate_last).rounded(torch.float32)
            tokens, shared = ({name: mine(t) for name, t in d.items()} for d in (whole.tokens, whole.shared))
            part = Problem(whole.operator, tokens, shared, whole.options | {"tp_group": dist.group.WORLD})
            found = part.solve(backend, cotangents=(mine(whole.cotangents()[0]), None))
            assert_agree(found, {name: mine(t) for name, t in whole.truth().items()}, 1e-4)

    with pytest.raises(ValueError, match="Omit tp_group"):
        ops.gated_rms_norm(torch.ones(4), torch.ones(4), group_size=4, tp_group=dist.group.WORLD)


@pytest.mark.slow
@cpu_backends
@pytest.mark.parametrize("ranks", [2, 4])
def test_groups_span_ranks(backend, ranks):
    run_ranks(ranks, _groups_span_ranks, backend)
