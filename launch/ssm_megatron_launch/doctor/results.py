"""The outcome of a check."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ssm_megatron_launch.checkpointing.consensus import from_every_rank
from ssm_megatron_launch.job.device import host_group, neighbourhood
from ssm_megatron_launch.monitoring.units import format_table

TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
Tensors = Mapping[str, Tensor]


class Outcome(NamedTuple):
    check: str
    dtype: torch.dtype
    forward: float  # the largest relative L2 error of the outputs
    backward: float | None  # and of the gradients
    note: str = ""

    @property
    def worst(self) -> float:
        return max(self.forward, self.backward or 0)

    @property
    def passed(self) -> bool:
        return self.worst <= TOLERANCE[self.dtype]


def compare(check: str, dtype: torch.dtype, run: Callable[[], tuple[Tensors, Tensors]]) -> Outcome:
    """`run` returns what was found and what is right. The names of gradients start with "d_"."""
    try:
        found, expected = run()
        errors = {name: _relative_error(found[name], right) for name, right in expected.items()}
    except Exception as error:  # one operator's failure should not hide the others' results
        reason = str(error).strip().partition("\n")[0]
        return Outcome(check, dtype, math.inf, None, f"{type(error).__name__}: {reason}")
    forward = max(error for name, error in errors.items() if not name.startswith("d_"))
    backward = max((error for name, error in errors.items() if name.startswith("d_")), default=None)
    wrong = [name for name, error in errors.items() if error > TOLERANCE[dtype]]
    return Outcome(check, dtype, forward, backward, f"wrong: {', '.join(wrong)}" if wrong else "")


def _relative_error(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape:
        return math.inf
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    error = (found - expected).norm().item() / max(expected.norm().item(), 1e-30)
    return math.inf if math.isnan(error) else error


def worst_of_ranks(outcomes: list[Outcome], neighbours: int | None = None) -> list[Outcome]:
    """Of all ranks, or of this one's run of so many `neighbours`."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return outcomes
    # The device's own collectives are among the things in doubt.
    host = host_group() if neighbours is None else neighbourhood(neighbours, "gloo")
    gathered, ranks = from_every_rank(outcomes, host), dist.get_process_group_ranks(host)
    dist.destroy_process_group(host)
    worst = [
        max(zip(ranks, by_rank, strict=True), key=lambda entry: entry[1].worst)
        for by_rank in zip(*gathered, strict=True)
    ]
    return [own if own.passed else own._replace(note=f"rank {rank}: {own.note}") for rank, own in worst]


def outcome_table(title: str, outcomes: Sequence[Outcome]) -> str:
    rows = [
        [
            own.check,
            str(own.dtype).removeprefix("torch."),
            *("-" if error is None else f"{error:.1e}" for error in (own.forward, own.backward, TOLERANCE[own.dtype])),
            "ok" if own.passed else f"FAILED {own.note}",
        ]
        for own in outcomes
    ]
    return format_table(title, [["check", "type", "forward", "backward", "limit", "result"], *rows])
