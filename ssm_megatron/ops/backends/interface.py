"""What a backend provides. Arguments arrive checked; see `ssm_megatron.ops` for their shapes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ssm_megatron.parallel.segments import Segments

Gradients = tuple[Tensor | None, ...]


class Request(NamedTuple):
    """What a backend needs to know to accept or decline a call."""

    operator: str
    device_type: str
    dtypes: frozenset[torch.dtype]
    state_size: int = 0


class Relay(Protocol):
    """Supplies a scan's segments with the state that reaches them from outside.

    Forward, that is each segment's entering state; backward, the gradient of its leaving state. A scan
    sends its summaries as early as it can and receives as late as it can, so that an exchange between
    ranks runs beside the work in between.
    """

    @property
    def wants_summary(self) -> bool:
        """If not, the scan need not call `send`."""

    def send(self, summary: Tensor, total_step: Tensor | None = None) -> None:
        """`summary` [S,...,N] is what comes out of each segment if nothing goes in.

        `total_step`, given forward only, is each segment's sum of steps. It broadcasts to [S,...,1].
        """

    def pass_on(self) -> None:
        """Optional, halfway from `send` to `receive`: the exchange's second round then runs beside the other half."""

    def receive(self) -> Tensor | None:
        """[S,...,N], or None for zeros."""


class Scan(Protocol):
    """A recurrence `state = exp(rate * step) * state + input`, run outside autograd."""

    def forward(self, inputs: Any, options: Any, segments: Segments, relay: Relay) -> tuple[Tensor, Gradients]:
        """The outputs, and the tensors to keep for `backward`."""

    def backward(
        self,
        inputs: Any,
        options: Any,
        segments: Segments,
        relay: Relay,
        entering: Tensor | None,
        kept: Gradients,
        dy: Tensor,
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


class ModalInputs(NamedTuple):
    """Poles and residues are [G,N,1] if real and [G,N,2] if complex. A state is [S,C,N] or [S,C,2N] to match."""

    x: Tensor
    log_poles: Tensor
    residues: Tensor
    D: Tensor | None


class ConvInputs(NamedTuple):
    """`weight` is [G,W]. `entering` is [S,W-1,C], contiguous, and None for zeros or if W = 1."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    entering: Tensor | None


class Conv(NamedTuple):
    """A convolution, run outside autograd. Forward keeps nothing, so it may run before the entering state is known."""

    forward: Callable[[ConvInputs, bool, Segments], Tensor]  # (inputs, silu, segments) to y
    backward: Callable[[ConvInputs, bool, Segments, Tensor], tuple[Any, ...]]  # those and dy to each input's gradient


@dataclass(frozen=True)
class NormOptions:
    eps: float
    width: int  # channels of one group that this rank holds
    group_size: int  # channels of one group on all ranks
    norm_before_gate: bool
    sum_over_ranks: Callable[[Tensor], Tensor] | None  # differentiable; None where no group spans ranks


class Backend(Protocol):
    """A backend is a module with these names."""

    ssd: Scan
    selective_scan: Scan
    modal_conv: Scan

    def declines(self, request: Request) -> str | None:
        """Why it cannot serve the request, if it cannot."""

    def causal_conv(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Conv, Tensor, Tensor, Tensor | None]:
        """The kernels for this filter, and the arguments as those take them. Differentiable."""

    def gated_rms_norm(
        self, x: Tensor, weight: Tensor, z: Tensor | None, bias: Tensor | None, options: NormOptions
    ) -> Tensor:
        """Differentiable. `x` and `z` are [tokens,C]."""

    def conv_update(
        self,
        state: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        silu: bool,
        positions: Tensor | None,
        slots: Tensor | None,
    ) -> Tensor:
        """This and the next two are the decode steps of `ssm_megatron.ops.updates`."""

    def scan_update(self, state: Tensor, inputs: ScanInputs, options: ScanOptions, slots: Tensor | None) -> Tensor: ...

    def modal_update(self, state: Tensor, inputs: ModalInputs, slots: Tensor | None) -> Tensor: ...


def compute_dtype(*tensors: Tensor | None) -> torch.dtype:
    """The type of states and sums: float32, or float64 if any tensor is."""
    return torch.float64 if any(t is not None and t.dtype == torch.float64 for t in tensors) else torch.float32


def by_channel(weight: Tensor, channels: int) -> Tensor:
    """[G,W] to [C,W]. Differentiable."""
    if len(weight) == channels:
        return weight
    return weight[:, None].expand(-1, channels // len(weight), -1).flatten(0, 1)
