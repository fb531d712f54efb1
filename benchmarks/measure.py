"""Agreement and timing, as every section does them."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key", bound=Hashable)
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}


class Disagreement(Exception):
    """Two things that were to be timed side by side do not compute the same."""


def check_agreement(what: str, ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor], dtype: torch.dtype) -> float:
    """The largest relative L2 error over `theirs`, which holds outputs and gradients by name."""
    errors = {}
    for name, expected in theirs.items():
        if ours[name].shape != expected.shape:
            raise Disagreement(f"{what}: {name} is {list(ours[name].shape)} and {list(expected.shape)}")
        difference = ours[name].detach().float() - expected.detach().float()
        errors[name] = (difference.norm() / expected.detach().float().norm().clamp(min=1e-30)).item()
    if wrong := {name: f"{error:.1e}" for name, error in errors.items() if not error <= TOLERANCE[dtype]}:
        raise Disagreement(f"{what}: relative errors {wrong} are above {TOLERANCE[dtype]}")
    return max(errors.values())


def seconds_in_turn(
    calls: Mapping[Key, Callable[[], object]], rounds: int, clock: Callable[[], float] = time.perf_counter
) -> dict[Key, float]:
    """Each call's median time. They take turns after one warm-up, so that the machine's load falls on all."""
    times: dict[Key, list[float]] = {key: [] for key in calls}
    for _ in range(rounds + 1):
        for key, call in calls.items():
            began = clock()
            call()
            times[key].append(clock() - began)
    return {key: statistics.median(own[1:]) for key, own in times.items()}
