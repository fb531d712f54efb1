"""Every candidate that a GPU may choose gives the right values, there and in the interpreter."""

import pytest
import torch
from triton.runtime.errors import OutOfResources

from benchmarks.compiled.candidates import each_candidate
from ssm_megatron.ops.norm.triton.norm_kernels import norm_forward
from support.ahead_of_time import SMALL, compiled, delta_layers, described, kernels_in_source, layers
from support.problems import TOLERANCE, assert_agree, conv_problem
from support.steps import STEP_PROBLEMS, check_steps
from support.targets import needs_interpreter


@pytest.mark.slow
@needs_interpreter
def test_the_interpreter_checks_every_kernel_with_the_tiles_that_a_gpu_gets(gpu_tiles, monkeypatch):
    """Small tiles once hid an overflow. The launches must be those of a process that is not interpreted."""
    launches, kind = set(), type(norm_forward)
    with_grid = kind.__getitem__

    def recording(kernel, grid):
        def launch(*arguments, **constants):
            launches.add(frozenset(described(kernel.fn, grid, constants).items()))
            with_grid(kernel, grid)(*arguments, **constants)

        return launch

    monkeypatch.setattr(kind, "__getitem__", recording)
    for problem in SMALL.values():
        each_candidate(lambda _, problem=problem: problem.check(("triton", "cpu"), torch.bfloat16))
    for problem in STEP_PROBLEMS.values():
        check_steps(problem, ("triton", "cpu"))

    reports = compiled("newest", "sm_90", "launches")
    assert launches == {
        frozenset(item for item in r.items() if item[0] not in ("triton", "candidate")) for r in reports
    }
    assert {dict(launch)["kernel"] for launch in launches} == kernels_in_source()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layer",
    range(9),
    ids=["ssd", "conv", "norm", "selective", "modal", "wide-conv", "conv-9", "delta", "delta-channel"],
)
def test_every_candidate_on_a_gpu(layer):
    problem = [*layers(1100, states=True), conv_problem(1, 1100, C=256, W=9), *delta_layers(1100, 512)][layer]
    problem = problem.rounded(torch.bfloat16)
    truth = problem.rounded(torch.float64).solve("torch", "cuda")

    def fault(index):
        try:
            assert_agree(problem.solve("triton", "cuda"), truth, TOLERANCE[torch.bfloat16])
        except OutOfResources as error:  # the tuner passes over these
            return None if index else str(error)
        except AssertionError as error:
            return f"candidate {index}: {error}"
        return None

    assert list(filter(None, each_candidate(fault))) == []
