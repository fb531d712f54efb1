"""The trapezoid at a segment's start, where it takes its share of the token before.

That share is a matrix that joins the entering state. So no kernel reads beyond its segment, and the fold stays linear.
"""

import collections
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssm_megatron.capture import table_cache
from ssm_megatron.ops.backends.interface import Gradients, Relay, Scan
from ssm_megatron.ops.mamba3.interface import Mamba3Inputs, written_by
from ssm_megatron.ops.mamba3.relays import Between
from ssm_megatron.ops.mamba3.transition import Turn
from ssm_megatron.parallel.segments import Segments, device_table

InputsWithShare: Any = collections.namedtuple("InputsWithShare", [*Mamba3Inputs._fields, "share"])  # type: ignore[misc]


def with_share(inputs: Mamba3Inputs, previous: Tensor, segments: Segments) -> Any:
    """`previous` [S,H,R,P+N] is the token before each segment. An empty segment takes none of it."""
    owners, rows, starts = _first_tokens(segments, previous.device)
    dt, trapezoid = (t[rows, starts].to(previous.dtype) for t in (inputs.dt, inputs.trapezoid))
    weights = previous.new_zeros(previous.shape[:2]).index_copy(0, owners, (1 - trapezoid) * dt)
    return InputsWithShare._make([*inputs, written_by(previous, inputs.x.shape[-1], weights)])


@table_cache(32)
def _first_tokens(segments: Segments, device: torch.device) -> tuple[Tensor, ...]:
    rows, starts, ends = segments.columns()
    owners = np.flatnonzero(ends > starts)
    return tuple(device_table(column, device) for column in (owners, rows[owners], starts[owners]))


class ScanWithShare:
    """A backend's `Scan`, for inputs from `with_share`."""

    def __init__(self, scan: Scan) -> None:
        self.scan = scan

    def forward(self, inputs: Any, options: Any, segments: Segments, relay: Relay) -> tuple[Tensor, Gradients]:
        adding = _Adding(relay, inputs.share)
        y, kept = self.scan.forward(Mamba3Inputs(*inputs[:-1]), options, segments, adding)
        return y, (adding.effect, *kept)

    def backward(
        self, inputs: Any, options: Any, segments: Segments, relay: Relay, kept: Gradients, dy: Tensor
    ) -> Gradients:
        watching = _Watching(relay, kept[0])
        gradients = self.scan.backward(Mamba3Inputs(*inputs[:-1]), options, segments, watching, kept[1:], dy)
        return *gradients, watching.d_entering


class _Adding(Between):
    """The forward `Relay`."""

    def __init__(self, relay: Relay, share: Tensor) -> None:
        super().__init__(relay)
        self.share = share
        self.effect: Tensor | None = None

    def send(self, summary: Tensor, effect: Tensor | None = None) -> None:
        assert effect is not None
        self.effect = effect
        self.relay.send(Turn(effect).advance(self.share, summary), effect)

    def receive(self) -> Tensor:
        entering = self.relay.receive()
        return self.share if entering is None else entering + self.share


class _Watching(Between):
    """The backward `Relay`. It learns the gradient of each segment's entering state, which is the share's too."""

    def __init__(self, relay: Relay, effect: Tensor | None) -> None:
        super().__init__(relay)
        self.effect, self.wants_summary = effect, True

    def send(self, summary: Tensor, effect: Tensor | None = None) -> None:
        self.d_entering = summary
        if self.relay.wants_summary:
            self.relay.send(summary)

    def receive(self) -> Tensor | None:
        if (d_leaving := self.relay.receive()) is not None:
            assert self.effect is not None
            self.d_entering = Turn(self.effect).transposed().advance(d_leaving, self.d_entering)
        return d_leaving
