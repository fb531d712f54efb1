"""Times ours beside the fastest of a peer's settings, once all of them agree with ours."""

import resource
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from benchmarks.figures import Figure
from benchmarks.measure import check_agreement, seconds_in_turn

Pass = Callable[[], Mapping[str, Tensor]]  # does the work to be timed; returns its outputs and gradients by name


@dataclass(frozen=True)
class Contest:
    name: str
    case: str
    ours: Pass
    peer: str
    theirs: Mapping[str, Pass]  # by setting, such as "chunk 64"
    target: float
    variants: Mapping[str, Pass] = field(default_factory=dict)  # of ours; they only inform the note

    def time(self, rounds: int) -> Figure:
        found = self.ours()
        errors = [
            check_agreement(f"{self.name} beside {self.peer}, {setting}", found, call(), torch.float32)
            for setting, call in self.theirs.items()
        ]
        calls = {key: _Metered(call) for key, call in {"ours": self.ours, **self.variants, **self.theirs}.items()}
        times = seconds_in_turn(calls, rounds, time.process_time)  # user plus system: other processes do not count
        theirs = {setting: 1e3 * times[setting] for setting in self.theirs}
        best = min(theirs, key=theirs.__getitem__)
        shares = {"ours": calls["ours"].system_share, "peer": calls[best].system_share}
        notes = [
            f"peer's best: {best}",
            f"system time {shares['ours']:.0%} of ours, {shares['peer']:.0%} of the peer's",
        ]
        notes += [f"ratio {times[best] / times[variant]:.2f} {variant}" for variant in self.variants]
        return Figure(
            self.name,
            self.case,
            "ms",
            1e3 * times["ours"],
            self.peer,
            theirs[best],
            target=(">=", self.target),
            note="; ".join(notes),
            details={"peer_ms": theirs, "system_share": shares, "relative_error": max(errors), "rounds": rounds},
        )


class _Metered:
    """Page faults on large temporaries are system time. A small share shows that the heap had room."""

    def __init__(self, call: Pass) -> None:
        self.call, self.user, self.system = call, 0.0, 0.0

    def __call__(self) -> None:
        before = resource.getrusage(resource.RUSAGE_SELF)
        self.call()
        after = resource.getrusage(resource.RUSAGE_SELF)
        self.user += after.ru_utime - before.ru_utime
        self.system += after.ru_stime - before.ru_stime

    @property
    def system_share(self) -> float:
        return self.system / max(self.user + self.system, 1e-9)
