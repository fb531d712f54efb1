"""Runs every operator on a device, forward and backward, against the reference."""

from collections.abc import Sequence

import torch

from ssm_megatron.ops.backends import Backend
from ssm_megatron.ops.samples import SequenceProblem, every_problem
from ssm_megatron_launch.doctor.results import Outcome, compare

_DOCUMENTS = [0, 3, 131, 144]


def check_operators(backend: str | Backend, device: torch.device, dtypes: Sequence[torch.dtype]) -> list[Outcome]:
    problems, outcomes = every_problem(_DOCUMENTS[-1]), []
    problems |= {
        f"{name}, packed": own.packed(_DOCUMENTS) for name, own in problems.items() if isinstance(own, SequenceProblem)
    }
    for name, problem in sorted(problems.items()):
        truth = problem.truth()
        for dtype in dtypes:
            outcomes.append(compare(name, dtype, lambda: (problem.solve(backend, device, dtype), truth)))  # noqa: B023
    return outcomes
