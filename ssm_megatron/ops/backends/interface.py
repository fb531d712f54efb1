"""What the scans' kernels provide and take. Arguments arrive checked; each operator gives their shapes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ssm_megatron.ops.backends.splitting import Destinations
from ssm_megatron.parallel.segments import Segments

Gradients = tuple[Tensor | None, ...]


class Relay(Protocol):
    """Supplies a scan's segments with the state that reaches them from outside.

    Forward, that is each segment's entering state; backward, the gradient of its leaving state. A scan
    sends its summaries as early as it can and receives as late as it can, so that an exchange between
    ranks runs beside the work in between.

    On one rank nothing travels, and `is_local` is true. A scan whose effects are costly may then `receive` first, and
    where a summary is wanted set `result`, in place of `send`. It must do the same in forward and in backward.
    """

    is_local: bool
    result: Tensor | None  # [S,...,N]: what comes out of each segment when what was received goes in

    @property
    def wants_summary(self) -> bool:
        """If not, the scan need not call `send`."""

    def send(self, summary: Tensor, effect: Tensor | None = None) -> None:
        """`summary` [S,...,N] is what comes out of each segment if nothing goes in.

        `effect`, given forward only, is what the scan's `Transition` needs of each segment: for a `Rate` its sum of
        steps, which broadcasts to [S,...,1], and for `Dense` its matrix.
        """

    def pass_on(self) -> None:
        """Optional, halfway from `send` to `receive`: the exchange's second round then runs beside the other half."""

    def receive(self) -> Tensor | None:
        """[S,...,N], or None for zeros."""


class Scan(Protocol):
    """A recurrence `state = transition(state) + input`, run outside autograd. A module with these functions is one."""

    def forward(self, inputs: Any, options: Any, segments: Segments, relay: Relay) -> tuple[Tensor, Gradients]:
        """The outputs, and the tensors to keep for `backward`: the entering state too, if that needs it."""

    def backward(
        self, inputs: Any, options: Any, segments: Segments, relay: Relay, kept: Gradients, dy: Tensor
    ) -> Gradients:
        """One gradient for each of `inputs`, in any floating type."""


class ScanInputs(NamedTuple):
    """Of `ssd` and `selective_scan`. B and C always have their dimension of groups."""

    x: Tensor
    dt: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor | None
    z: Tensor | None
    dt_bias: Tensor | None


@dataclass(frozen=True)
class ScanOptions:
    dt_softplus: bool
    dt_limit: tuple[float, float] | None
    chunk_size: int | None
    gradient_out: Destinations = field(default_factory=dict)


def compute_dtype(*tensors: Tensor | None) -> torch.dtype:
    """The type of states and sums: float32, or float64 if any tensor is."""
    return torch.float64 if any(t is not None and t.dtype == torch.float64 for t in tensors) else torch.float32


def by_channel(weight: Tensor, channels: int) -> Tensor:
    """[G,W] to [C,W]. Differentiable."""
    if len(weight) == channels:
        return weight
    return weight[:, None].expand(-1, channels // len(weight), -1).flatten(0, 1)
