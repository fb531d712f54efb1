"""Conformance of `causal_conv`."""

import pytest
import torch
import torch.nn.functional as F

from ssm_megatron import ops
from support.problems import assert_values, conv_problem, unit_conv
from support.targets import every_target, fast_targets


@every_target
def test_last_tap_meets_the_current_token(target):
    with torch.device(target.device):
        x, weight, state = torch.tensor([[[1.0], [2]]]), torch.tensor([[100.0, 10, 1]]), torch.tensor([[[7.0], [8]]])
    y, leaving = ops.causal_conv(x, weight, state=state, return_state=True, backend=target.backend)
    assert_values(y, [781, 812])
    assert_values(leaving, [1, 2])


@every_target
def test_unit_conv(target):
    x = torch.arange(1.0, 9, device=target.device)[None].requires_grad_()
    y, _ = unit_conv(x, backend=target.backend)
    y.sum().backward()
    assert_values(y, [1, 3, 6, 10, 14, 18, 22, 26])
    assert_values(x.grad, [4, 4, 4, 4, 4, 3, 2, 1])


@pytest.mark.parametrize("activation", ["silu", "swish"])
def test_reference_matches_conv1d_with_grouped_weights(activation):
    problem = conv_problem(C=6, G=2, states=False, activation=activation)
    x, weight, bias = problem.tokens["x"], problem.shared["weight"][[0, 0, 0, 1, 1, 1]], problem.shared["bias"]
    expected = F.silu(F.conv1d(F.pad(x.mT, (3, 0)), weight[:, None], bias, groups=6)).mT
    torch.testing.assert_close(problem.truth()["y"], expected)


@fast_targets
@pytest.mark.parametrize("W", [1, 2, 4, 5, 7])
@pytest.mark.parametrize("length", [1, 63, 65])
def test_ordinary_shapes(target, W, length):
    conv_problem(length=length, C=10, W=W, G=5).check(target)


@fast_targets
@pytest.mark.parametrize(("C", "G", "W"), [(32, 2, 128), (70, 1, 17), (10, 2, 65), (4, 4, 33)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_wide_filters(target, C, G, W, dtype):
    conv_problem(documents=[270, 1, 64], C=C, G=G, W=W).check(target, dtype)


@fast_targets
def test_many_channels(target):
    conv_problem(length=9, C=300).check(target)


@fast_targets
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_filter_longer_than_the_documents(target, dtype):
    conv_problem(documents=[3, 40], C=3, W=70).check(target, dtype)
