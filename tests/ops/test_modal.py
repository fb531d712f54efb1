"""Conformance of `modal_conv`."""

import math

import pytest
import torch
import torch.nn.functional as F

from ssm_megatron import ops
from ssm_megatron.ops.backends.triton import tiles
from ssm_megatron.ops.modal import triton as modal
from support.problems import (
    TOLERANCE,
    assert_agree,
    assert_values,
    largest_allocation,
    long_conv_problem,
    modal_problem,
)
from support.targets import every_dtype, every_target, fast_targets, triton_targets

every_method = pytest.mark.parametrize("method", ["chunked", "fft"])


@every_target
@every_method
def test_impulse_gives_the_filter(target, method):
    with torch.device(target.device):
        x, log_poles = torch.eye(5)[:1, :, None], torch.tensor([[complex(-math.log(2), math.pi / 3)]])
        residues, D = torch.tensor([[2 + 2j]]), torch.tensor([10.0])
    y, leaving = ops.modal_conv(x, log_poles, residues, D=D, method=method, return_state=True, backend=target.backend)
    taps = [2 ** (1 - t) * (math.cos(t * math.pi / 3) - math.sin(t * math.pi / 3)) for t in range(5)]
    assert_values(y, [taps[0] + 10, *taps[1:]], 1e-4)
    assert_values(torch.view_as_real(leaving), [-1 / 32, -math.sqrt(3) / 32], 1e-4)


@fast_targets
def test_complex_tensors_equal_real_pairs(target):
    problem = modal_problem().rounded(torch.float32)
    expected = problem.solve(*target)

    def as_complex(x, D, **rest):
        rest |= {name: torch.view_as_complex(rest[name]) for name in ("log_poles", "residues", "state")}
        y, leaving = ops.modal_conv(x, D=D, **rest)
        assert leaving.dtype == torch.complex64
        return y, torch.view_as_real(leaving)

    problem.operator = as_complex
    assert_agree(problem.solve(*target), expected, 1e-6)


@fast_targets
@every_method
@pytest.mark.parametrize(("C", "G", "N", "length"), [(1, 1, 1, 1), (300, 300, 3, 9), (4, 1, 20, 65), (6, 2, 2, 280)])
def test_real_poles_and_ordinary_shapes(target, method, C, G, N, length):
    modal_problem(1, length, C, G, N, pairs=False, method=method).check(target)


@pytest.fixture
def products(monkeypatch):
    """Triton takes matrix products for every pass."""
    monkeypatch.setattr(tiles, "INTERPRETED", False)
    monkeypatch.setattr(
        modal, "choose", lambda _, table, tensors: {
            part: next(one for one in own if one["design"] == "products") for part, own in table.items()
        },
    )  # fmt: skip


@pytest.mark.slow
@triton_targets
@pytest.mark.parametrize(
    ("C", "G", "N", "pairs", "documents"),
    [(18, 6, 3, True, [130, 0, 16, 5, 47]), (3, 3, 20, False, [1] * 15 + [33, 20]), (2, 1, 16, False, [64])],
)
def test_matrix_products(target, products, C, G, N, pairs, documents):
    modal_problem(C=C, G=G, N=N, pairs=pairs, documents=documents, extras=N < 16).check(target, torch.bfloat16)


@triton_targets
def test_matrix_products_keep_what_is_left_of_cancelling_modes(target, products):
    problem = modal_problem(1, 100, 2, 2, 2, pairs=False, states=False, extras=False)
    problem.shared |= {"log_poles": torch.tensor([[-0.02, -0.0201]] * 2), "residues": torch.tensor([[1e3, -1e3]] * 2)}
    problem = problem.rounded(torch.bfloat16)
    found, truth = problem.solve(*target), problem.truth()
    assert_agree(*({name: own[name] for name in ("y", "d_x")} for own in (found, truth)), TOLERANCE[torch.bfloat16])


@pytest.mark.slow
@fast_targets
@every_method
def test_slow_poles_keep_their_phase(target, method):
    problem = modal_problem(1, 1200 if target == ("triton", "cpu") else 6000, 2, 2, 2, method=method)
    problem.shared["log_poles"] = torch.tensor([[[-1e-5, 3.0], [-1e-4, -2.2]], [[0, 1.1], [-1e-3, 0.01]]])
    problem.check(target)


@fast_targets
def test_a_later_token_changes_no_earlier_output(target):
    problem = modal_problem(1, 1024, 2, 1, 2, states=False).rounded(torch.float32)
    x, *parameters = (t.to(target.device) for t in (problem.tokens["x"], *problem.shared.values()))
    before, _ = ops.modal_conv(x, *parameters[:2], backend=target.backend)
    x[0, 600] = 1e10
    after, _ = ops.modal_conv(x, *parameters[:2], backend=target.backend)
    assert torch.equal(after[:, :600], before[:, :600])
    by_fft, _ = ops.modal_conv(x, *parameters[:2], method="fft", cu_seqlens=[0, 600, 1024], backend=target.backend)
    assert_agree({"y": by_fft[:, :600]}, {"y": before[:, :600]}, 1e-4)


def test_another_convolution_replaces_the_fft():
    lengths = []

    def direct(inputs, taps):
        lengths.append(taps.shape[1])
        return F.conv1d(F.pad(inputs, (taps.shape[1] - 1, 0)), taps.flip(1)[:, None], groups=len(taps))

    modal_problem(documents=[9, 4], method="fft", convolve=direct).check(("torch", "cpu"))
    assert set(lengths) == {9, 4}


def test_chunked_method_makes_no_full_length_filter():
    length, C, N = 8192, 8, 16
    assert largest_allocation(modal_problem(1, length, C, C, N)) <= 1.5 * length * C * 4


@every_dtype
def test_long_conv_matches_the_token_loop(dtype):
    long_conv_problem(documents=[1, 0, 30, 8]).check(("torch", "cpu"), dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "scan"}, "method must be"),
        ({"convolve": print}, "convolve needs method='fft'"),
        ({"residues": torch.ones(3, 3)}, r"residues must be \[G=3, N=3, parts=2\]"),
        ({"residues": torch.ones(3, 3, dtype=torch.complex64)}, "must all be complex"),
    ],
)
def test_bad_argument_is_named(change, message):
    problem = modal_problem()
    with pytest.raises(ValueError, match=message):
        ops.modal_conv(**(problem.tokens | problem.shared | change))
