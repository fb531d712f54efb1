"""Mamba-2's scan as matrix products inside chunks, with a state carried between them.

K chunks, Q tokens in each, R heads in each of G groups. Token j writes and token i reads. B and C stay
[K,G,N,Q]: a product with a state takes the R heads of a group as one matrix.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.backends.decay import Decay
from ssm_megatron.backends.interface import Gradients, Relay, ScanInputs, ScanOptions, compute_dtype
from ssm_megatron.backends.segments import Segments
from ssm_megatron.backends.torch.chunking import chunking, fitted_size
from ssm_megatron.backends.torch.gate import silu_backward
from ssm_megatron.backends.torch.steps import Decays, step_sizes

# Elements of the [Q,Q] matrices alive at once: a CPU wants them in its cache, an accelerator wants few launches.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**18, 2**26


class _Chunked:
    """The inputs in chunks, and the products that forward and backward share."""

    def __init__(self, inputs: ScanInputs, options: ScanOptions, segments: Segments) -> None:
        self.dtype = dtype = compute_dtype(*inputs)
        self.on_cpu = inputs.x.device.type == "cpu"
        self.chunks = chunking(segments, _chunk_size(options, segments, self.on_cpu), inputs.x.device)
        self.groups = inputs.B.shape[2]
        self.A = inputs.A.to(dtype)[:, None]
        self.D = None if inputs.D is None else inputs.D.to(dtype).reshape(len(self.A), -1, 1)

        steps, self.slope = step_sizes(inputs.dt, inputs.dt_bias, options, dtype)
        self.steps = self.chunks.split(steps, dtype)[:, :, None]  # [K,H,1,Q]
        self.decays = Decays(self.steps * self.A[..., None])
        self.x = self.chunks.split(inputs.x, dtype)  # [K,H,P,Q]
        self.z = None if inputs.z is None else self.chunks.split(inputs.z, dtype)
        self.B, self.C = self.chunks.split(inputs.B, dtype), self.chunks.split(inputs.C, dtype)
        self.written = self.x * self.steps
        self.scores = (self.B.mT @ self.C).triu_()[:, :, None]  # [K,G,1,j,i]

    def blocks(self) -> Iterator[slice]:
        count, heads, _, size = self.x.shape
        step = max(1, (_CPU_BLOCK if self.on_cpu else _ACCELERATOR_BLOCK) // (heads * size * size))
        return (slice(start, start + step) for start in range(0, count, step))

    def by_group(self, heads: Tensor) -> Tensor:
        """[K,H,...] to [K,G,R,...]."""
        return heads.unflatten(1, (self.groups, -1))

    def stacked(self, heads: Tensor) -> Tensor:
        """[K,H,P,...] to [K,G,RP,...]."""
        return self.by_group(heads).flatten(2, 3)

    def times_group(self, heads: Tensor, shared: Tensor) -> Tensor:
        """[K,H,P,a] @ [K,G,a,b], each head with its group's matrix."""
        return (self.stacked(heads) @ shared).view(*heads.shape[:3], shared.shape[-1])

    def between(self, block: slice) -> Tensor:
        return self.by_group(self.decays.between(block).squeeze(2))

    def added_states(self) -> Tensor:
        return self.times_group(self.written * self.decays.to_end, self.B.mT)

    def outputs_within_chunks(self) -> Tensor:
        y = torch.empty_like(self.x)
        for block in self.blocks():
            torch.matmul(self.written[block], self.between(block).mul_(self.scores[block]).flatten(1, 2), out=y[block])
        return y if self.D is None else y.addcmul_(self.x, self.D)

    def add_outputs_of_states(self, y: Tensor, states: Tensor) -> Tensor:
        return y.addcmul_(self.times_group(states, self.C), self.decays.from_start)


def _chunk_size(options: ScanOptions, segments: Segments, on_cpu: bool) -> int:
    if options.chunk_size:
        return min(options.chunk_size, max(1, segments.longest))
    return fitted_size(segments, 64 if on_cpu else 128)


def forward(inputs: ScanInputs, options: ScanOptions, segments: Segments, relay: Relay) -> tuple[Tensor, Gradients]:
    data = _Chunked(inputs, options, segments)
    chunks, decay = data.chunks, Decay(data.decays.total)
    added = data.added_states() if chunks.links or relay.wants_summary else None
    if added is not None and relay.wants_summary:
        relay.send(chunks.summarize(added, decay), chunks.sum_by_segment(data.steps.sum(-1, keepdim=True)))
    y = data.outputs_within_chunks()
    states = relay.receive()
    if added is not None and chunks.links:
        states = chunks.carry(added, decay, states)
    if states is not None:
        data.add_outputs_of_states(y, states)
    if data.z is not None:
        y *= F.silu(data.z)
    return chunks.merge(y, inputs.x.dtype), ()


def backward(
    inputs: ScanInputs,
    options: ScanOptions,
    segments: Segments,
    relay: Relay,
    entering: Tensor | None,
    kept: Gradients,
    dy: Tensor,
) -> Gradients:
    data = _Chunked(inputs, options, segments)
    chunks, decays = data.chunks, data.decays
    d_gated = chunks.split(dy, data.dtype)
    dy = d_gated if data.z is None else d_gated * F.silu(data.z)
    d_read = dy * decays.from_start
    d_added = data.times_group(d_read, data.C.mT) if chunks.links or relay.wants_summary else None
    if d_added is not None and relay.wants_summary:
        relay.send(chunks.summarize(d_added, Decay(decays.total), reverse=True))

    # A token's log decay scales every path that starts before it and ends at or after it. Adding those
    # paths up directly, not as a difference of running sums, keeps the gradient right beside a huge step.
    d_written, dB, dC, d_log_decay = _gradients_within_chunks(data, dy)

    states = chunks.carry(data.added_states(), Decay(decays.total), entering) if chunks.links else entering
    if states is not None:
        dC += data.stacked(states).mT @ data.stacked(d_read)
        from_earlier_chunks = (data.times_group(states, data.C) * d_read).sum(2, keepdim=True)
        d_log_decay += from_earlier_chunks.flip(-1).cumsum(-1).flip(-1)

    d_states = relay.receive()
    if d_added is not None and chunks.links:
        d_states = chunks.carry(d_added, Decay(decays.total), d_states, reverse=True)
    del d_added, d_read
    if d_states is not None:
        dB += data.stacked(d_states).mT @ data.stacked(data.written * decays.to_end)
        to_later_chunks = data.times_group(d_states, data.B).mul_(decays.to_end)
        d_written += to_later_chunks
        d_log_decay[..., 1:] += to_later_chunks.mul_(data.written).sum(2, keepdim=True).cumsum(-1)[..., :-1]
        if states is not None:
            d_log_decay += decays.total * (states * d_states).sum((2, 3), keepdim=True)

    dz = dD = None
    if data.z is not None:
        y = data.outputs_within_chunks()
        y = y if states is None else data.add_outputs_of_states(y, states)
        dz = chunks.merge(silu_backward(y.mul_(d_gated), data.z), data.dtype)
    d_steps = (d_written * data.x).sum(2) + d_log_decay[:, :, 0] * data.A
    # A token in no segment may hold anything, so its slope must not be multiplied by its zero gradient.
    slope = chunks.split(data.slope, data.dtype)
    d_dt = chunks.merge(d_steps * slope, data.dtype)
    dx = d_written.mul_(data.steps)
    if inputs.D is not None and data.D is not None:
        dx.addcmul_(dy, data.D)
        dD = (dy * data.x).sum((0, 3)).sum_to_size(data.D.shape[:2]).view(inputs.D.shape)
    return (
        chunks.merge(dx, inputs.x.dtype),
        d_dt,
        (d_log_decay * data.steps).sum((0, 2, 3)),
        chunks.merge(dB, inputs.B.dtype),
        chunks.merge(dC, inputs.C.dtype),
        dD,
        dz,
        None if inputs.dt_bias is None else d_dt.sum((0, 1)),
    )


def _gradients_within_chunks(data: _Chunked, dy: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gradients of the written values, B, C and the log decays, by the paths that stay inside a chunk."""
    d_written, d_scores, d_log_decay = (torch.empty_like(t) for t in (dy, data.scores, data.steps))
    at_or_after = dy.new_ones(dy.shape[-1], dy.shape[-1]).tril_()
    for block in data.blocks():
        between = data.between(block)
        paths = data.by_group(data.written[block].mT @ dy[block]).mul_(between)
        torch.sum(paths, 2, keepdim=True, out=d_scores[block])
        torch.matmul(dy[block], between.mul_(data.scores[block]).flatten(1, 2).mT, out=d_written[block])
        crossing = (paths.mul_(data.scores[block]).flatten(1, 2) @ at_or_after).triu_(1)
        torch.sum(crossing, 2, keepdim=True, out=d_log_decay[block])
    d_scores = d_scores.squeeze(2).triu_()
    return d_written, data.C @ d_scores.mT, data.B @ d_scores, d_log_decay
