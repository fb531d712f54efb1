"""The same inputs give the same bits, whenever and in whatever order a kernel's programs run."""

import contextlib
import math
from unittest import mock

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import interpreter_builder

from support.problems import SEQUENCE_PROBLEMS, conv_problem, norm_problem
from support.ranks import run_ranks
from support.targets import FAST, needs_interpreter

DOCUMENTS = [34, 3, 9]
PROBLEMS = {name: make(documents=DOCUMENTS) for name, make in SEQUENCE_PROBLEMS.items() if name != "modal-fft"}
PROBLEMS |= {"conv-9": conv_problem(W=9, documents=DOCUMENTS), "norm": norm_problem((600, 20))}


@contextlib.contextmanager
def shuffled_programs():
    """The interpreter runs a launch's programs in order, and a GPU does not. Yields the size of each launch."""
    generator, sizes, order = np.random.default_rng(0), [], []
    start_program = interpreter_builder.set_grid_idx

    def start_another(*index):
        grid = interpreter_builder.grid_dim
        if not any(index):
            sizes.append(math.prod(grid))
            order[:] = generator.permutation(sizes[-1])
            if order == sorted(order):
                order.reverse()
        start_program(*map(int, np.unravel_index(order[np.ravel_multi_index(index, grid)], grid)))

    with mock.patch.object(interpreter_builder, "set_grid_idx", start_another):
        yield sizes


@triton.jit
def _sum_atomically(values, total):
    tl.atomic_add(total, tl.load(values + tl.program_id(0)))


@needs_interpreter
def test_shuffling_exposes_an_atomic_sum():
    values = torch.randn(64, generator=torch.Generator().manual_seed(0))
    in_order, shuffled = torch.zeros(1), torch.zeros(1)
    _sum_atomically[(64,)](values, in_order)
    with shuffled_programs():
        _sum_atomically[(64,)](values, shuffled)
    assert shuffled != in_order and shuffled.item() == pytest.approx(in_order.item(), abs=1e-4)


@pytest.mark.slow
@needs_interpreter
@pytest.mark.parametrize("name", PROBLEMS)
def test_the_order_of_programs_changes_no_bit(name, gpu_tiles):
    problem = PROBLEMS[name].rounded(torch.float32)
    with shuffled_programs() as sizes:
        shuffled = problem.solve("triton")
    assert min(sizes) > 2  # two terms give the same sum in either order
    torch.testing.assert_close(shuffled, problem.solve("triton"), rtol=0, atol=0)


def _repeated_backward(target):
    torch.use_deterministic_algorithms(True)
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    length = 2000 if target.device == "cuda" else 70
    problems = [make(1, length).rounded(torch.float32) for make in SEQUENCE_PROBLEMS.values()]
    return [[problem.solve(*target) for problem in problems] for _ in range(10)]


@pytest.mark.parametrize("target", [target for target in FAST if target.id != "triton"])
def test_deterministic_mode_repeats_bit_for_bit(target, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    first, second = run_ranks(2, _repeated_backward, target)
    for passes in (*first, *second):
        torch.testing.assert_close(passes, first[0], rtol=0, atol=0)
