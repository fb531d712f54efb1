"""What stands between a backend's scan and the `Relay` of its segments.

A backend keeps states at the angles of their segment's start, and they travel at those of their own token.
"""

from collections.abc import Callable

from torch import Tensor

from ssm_megatron.ops.backends.interface import Relay
from ssm_megatron.ops.mamba3.transition import effect_of, turned


class Between:
    """A `Relay` that hands everything on. It is never local, since it needs the scan to `send`."""

    is_local = False
    result: Tensor | None = None

    def __init__(self, relay: Relay) -> None:
        self.relay, self.wants_summary = relay, relay.wants_summary

    def send(self, summary: Tensor, effect: Tensor | None = None) -> None:
        self.relay.send(summary, effect)

    def pass_on(self) -> None:
        self.relay.pass_on()

    def receive(self) -> Tensor | None:
        return self.relay.receive()


class _Turning(Between):
    def __init__(self, relay: Relay, segment_angles: Callable[[], Tensor]) -> None:
        super().__init__(relay)
        self.segment_angles = segment_angles  # [S,H,F]


class TurningSummaries(_Turning):
    """For forward. The scan sends each segment's log decay [S,H,1,1] as its effect."""

    def send(self, summary: Tensor, effect: Tensor | None = None) -> None:
        assert effect is not None
        effect = effect_of(effect[:, :, 0, 0], self.segment_angles())
        self.relay.send(turned(summary, -effect[..., 1:]), effect)


class TurningGradients(_Turning):
    """For backward."""

    def receive(self) -> Tensor | None:
        d_leaving = self.relay.receive()
        return None if d_leaving is None else turned(d_leaving, self.segment_angles()[:, :, None])
