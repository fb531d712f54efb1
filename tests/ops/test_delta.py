"""Conformance of `delta_rule`."""

import math

import pytest
import torch

from ssm_megatron import ops
from ssm_megatron.ops.backends.torch import blocks
from support.problems import DECAYS, assert_agree, assert_values, delta_problem, largest_allocation
from support.targets import every_target, fast_targets

TORCH = ("torch", "cpu")
every_decay = pytest.mark.parametrize("decay", DECAYS)
with_decay = pytest.mark.parametrize("decay", DECAYS[1:])


@every_target
@pytest.mark.parametrize(
    ("decay", "y", "state"),
    [(None, [2, 6, 9], [5, 4]), (0.5, [2, 5, 6.25], [4.25, 2]), ([0.5, 0.25], [2, 5, 5.25], [4.25, 1])],
    ids=DECAYS,
)
def test_a_key_moves_its_value_towards_the_new_one(target, decay, y, state):
    """The first key stores 2, the second stores 4, and then the first goes halfway to 8. Decay comes first."""
    with torch.device(target.device):
        k, v = torch.tensor([[1.0, 0], [0, 1], [1, 0]]).view(1, 3, 1, 2), torch.tensor([2.0, 4, 8]).view(1, 3, 1, 1)
        beta = torch.tensor([1, 1, 0.5]).view(1, 3, 1)
        log_decay = decay and torch.tensor([decay] * 3).log()[None, :, None]
    found = ops.delta_rule(
        torch.ones_like(k), k, v, beta, log_decay, scale=1, return_state=True, backend=target.backend
    )
    assert_values(found[0], y)
    assert_values(found[1], state)


@every_target
def test_neighbouring_heads_share_a_key_head_and_the_default_scale(target):
    with torch.device(target.device):
        v, q = torch.tensor([1.0, 2, 3, 4]).view(1, 1, 4, 1), torch.tensor([[[[1.0] * 4, [10.0] * 4]]])
    y, _ = ops.delta_rule(q, torch.full_like(q, 0.5), v, torch.ones_like(v[..., 0]), backend=target.backend)
    assert_values(y, [1, 2, 30, 40])
    tiny = 1e-3 * q  # the first head's sum of squares is four times the 1e-6 that is added to it
    y, _ = ops.delta_rule(tiny, tiny, v, torch.ones_like(v[..., 0]), normalize_qk=True, backend=target.backend)
    assert_values(y, [0.4, 0.8, 1.5 * 400 / 401, 2 * 400 / 401])


@fast_targets
@pytest.mark.parametrize(
    ("H", "G", "V", "K", "length", "decay", "dtype"),
    [
        (1, 1, 1, 2, 1, "channel", torch.float32),
        (2, 2, 24, 20, 63, "channel", torch.bfloat16),
        (3, 1, 80, 20, 65, "none", torch.float16),
        (1, 1, 192, 96, 65, "head", torch.bfloat16),
        (1, 1, 16, 256, 9, "head", torch.float32),
    ],
    ids=str,
)
def test_ordinary_shapes(target, H, G, V, K, length, decay, dtype):
    delta_problem(1, length, H, V, G, K, decay=decay).check(target, dtype)


@every_decay
@pytest.mark.parametrize("chunk_size", [1, 2, 23, 1000])
def test_chunk_size_changes_no_result(decay, chunk_size):
    problem = delta_problem(H=4, G=2, documents=[9, 70, 0, 24], decay=decay, chunk_size=chunk_size)
    problem.check(TORCH, torch.float64)


@with_decay
@pytest.mark.parametrize("documents", [None, [12, 3, 0, 21, 9]], ids=["rows", "packed"])
def test_blocks_that_cut_through_steps(monkeypatch, decay, documents):
    monkeypatch.setattr(blocks, "_CPU_BLOCK", 3 * 2 * (2 * 4 * 8 + 6 * 8))  # three chunks
    delta_problem(length=19, documents=documents, decay=decay, chunk_size=4).check(TORCH, torch.float64)


@fast_targets
@every_decay
@pytest.mark.parametrize("spread", [0, 0.01], ids=["equal", "nearly-equal"])
def test_repeated_keys_with_the_largest_beta(target, decay, spread):
    """Nothing in the triangle is small then, and the state changes its sign at every token."""
    problem = delta_problem(1, 131, 1, decay=decay, chunk_size=64)
    problem.tokens["k"] = problem.tokens["k"][:, :1] + spread * problem.tokens["k"]
    problem.tokens["beta"].fill_(2)
    problem.check(target)


@fast_targets
def test_keys_and_betas_of_zero_and_keys_of_any_length(target):
    problem = delta_problem(1, 70)
    problem.tokens["beta"][:, 20:30] = 0
    problem.tokens["k"][:, 40:50] *= 1e4
    problem.check(target)
    problem.tokens["k"][:, 3:9] = problem.tokens["q"][:, 7:12] = 0
    problem.tokens["k"][:, 60:] *= 1e-4
    problem.check(target)


@fast_targets
@with_decay
def test_fast_decay_keeps_gradients_right(target, decay):
    problem = delta_problem(1, 70, 1, decay=decay)
    problem.tokens["log_decay"].fill_(-16)
    problem.check(target)


@fast_targets
@with_decay
def test_a_decay_that_erases_costs_the_others_nothing(target, decay):
    problem = delta_problem(1, 100, 1, decay=decay, chunk_size=64)
    log_decay = problem.tokens["log_decay"]
    some_channels = log_decay[..., ::2]
    some_channels[:, 5], some_channels[:, 20:40], some_channels[:, 64], log_decay[:, 80] = -1e7, -1e30, -200, -math.inf
    found = problem.check(target)
    # A layer multiplies this by the log decay, for the gradient of its rate.
    assert found["d_log_decay"][log_decay < -100].abs().max() < 1e-20


@with_decay
def test_a_decay_too_slow_for_one_float32_step_still_acts(decay):
    length, shape = 8192, (2,) if decay == "channel" else ()
    zeros, log_decay = torch.zeros(1, length, 1, 2), torch.full((1, length, 1, *shape), -2.5e-8)
    options = {"state": torch.ones(1, 1, 2, 2), "return_state": True, "chunk_size": 64, "backend": "torch"}
    _, leaving = ops.delta_rule(zeros, zeros, zeros, zeros[..., 0], log_decay, **options)
    assert_values(leaving, [math.exp(-2.5e-8 * length)] * 4)


@fast_targets
def test_a_later_token_changes_no_earlier_output(target):
    problem = delta_problem(1, 40, 1, decay="channel", states=False).rounded(torch.float32)
    tokens = {name: t.to(target.device) for name, t in problem.tokens.items()}
    before, _ = ops.delta_rule(**tokens, **problem.options, backend=target.backend)
    tokens["v"][:, 21], tokens["log_decay"][:, 21] = 1e10, -1e10
    after, _ = ops.delta_rule(**tokens, **problem.options, backend=target.backend)
    assert torch.equal(before[:, :21], after[:, :21]) and not torch.equal(before, after)


@fast_targets
def test_each_input_has_its_own_type(target):
    problem = delta_problem(1, 20).rounded(torch.bfloat16)
    problem.tokens |= {"log_decay": problem.tokens["log_decay"].float(), "beta": problem.tokens["beta"].half()}
    problem.shared["state"] = problem.shared["state"].bfloat16()
    found = problem.solve(*target)
    assert_agree(found, problem.truth(), 2e-2)
    assert found["leaving"].dtype == torch.float32


def test_torch_backend_saves_only_its_inputs():
    problem = delta_problem(length=200, states=False).rounded(torch.float32)
    tensors, saved = {name: t.requires_grad_() for name, t in problem.tokens.items()}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()) or t, lambda t: t):
        ops.delta_rule(**tensors, **problem.options, backend="torch")
    assert set(saved) == {t.data_ptr() for t in tensors.values()}


@pytest.mark.slow
def test_torch_backend_memory_is_linear_for_skewed_packing():
    short, long = (largest_allocation(delta_problem(documents=[2] * n + [2 * n])) for n in (16, 64))
    assert long <= 4.5 * short
