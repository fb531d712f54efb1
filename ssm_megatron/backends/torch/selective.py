"""Mamba-1's scan. Its decay differs for each state element, so there is no product form to use.

Chunks advance side by side, one token at a time. Only a few chunks over a stretch of a few tokens have their
states written out at once. K chunks, T tokens, G groups of c channels; a state is [G,N,c].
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
from ssm_megatron.backends.torch.steps import step_sizes

_STRETCH = 16
# State elements that one operation advances: enough to hide its cost on a CPU, or to fill an accelerator.
_CPU_WIDTH, _ACCELERATOR_WIDTH = 2**14, 2**22

_Place = tuple[slice, slice]  # chunks, tokens


class _Chunked:
    def __init__(self, inputs: ScanInputs, options: ScanOptions, segments: Segments) -> None:
        self.dtype = dtype = compute_dtype(*inputs)
        self.groups = inputs.B.shape[2]
        width = _CPU_WIDTH if inputs.x.device.type == "cpu" else _ACCELERATOR_WIDTH
        self.lanes = max(1, width // inputs.A.numel())
        # A segment of several chunks is walked twice, so cut no finer than it takes to fill the lanes.
        size = fitted_size(segments, max(16 * _STRETCH, -(-segments.tokens // self.lanes)))
        self.chunks = chunking(segments, size, inputs.x.device)

        self.A = self.inside(inputs.A[None].to(dtype))[0]
        steps, self.slope = step_sizes(inputs.dt, inputs.dt_bias, options, dtype)
        self.steps, self.x = self.channels(steps), self.channels(inputs.x)
        self.B, self.C = (self.chunks.rows(t, dtype)[..., None] for t in (inputs.B, inputs.C))  # [K,Q,G,N,1]
        self.written = self.steps * self.x
        self.elapsed = self.steps.sum(1)
        self.decay = Decay(torch.exp(self.elapsed * self.A))

    def channels(self, tokens: Tensor) -> Tensor:
        """[B,L,C] to [K,Q,G,1,c]."""
        return self.chunks.rows(tokens, self.dtype).unflatten(2, (self.groups, 1, -1))

    def inside(self, states: Tensor) -> Tensor:
        """[S,C,N] to [S,G,N,c]."""
        return states.unflatten(1, (self.groups, -1)).mT.contiguous()

    def outside(self, states: Tensor) -> Tensor:
        return states.mT.flatten(1, 2)

    def blocks(self) -> Iterator[list[_Place]]:
        """For each set of chunks that advance together, its stretches in order."""
        for first in range(0, self.chunks.count, self.lanes):
            lanes = slice(first, first + self.lanes)
            yield [(lanes, slice(start, start + _STRETCH)) for start in range(0, self.chunks.size, _STRETCH)]

    def walk(self, place: _Place, state: Tensor) -> tuple[Tensor, Tensor]:
        """The decays and states [K,T,G,N,c] of a stretch."""
        decays, states = (self.steps[place] * self.A).exp_(), self.written[place] * self.B[place]
        for decay, following in zip(decays.unbind(1), states.unbind(1), strict=True):
            state = following.addcmul_(decay, state)
        return decays, states

    def walk_back(self, place: _Place, decays: Tensor, dy: Tensor, d_state: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of a stretch's states and of the state that enters it."""
        d_states = dy[place] * self.C[place]
        by_token, decay_by_token = d_states.unbind(1), decays.unbind(1)
        by_token[-1].add_(d_state)
        for token in range(len(by_token) - 1, 0, -1):
            by_token[token - 1].addcmul_(decay_by_token[token], by_token[token])
        return d_states, by_token[0] * decay_by_token[0]

    def reaching(self, relay: Relay, dy: Tensor | None = None) -> Tensor:
        """The state that enters each chunk or, given `dy`, the gradient of the one that leaves it."""
        added, reverse = torch.zeros_like(self.decay.same), dy is not None
        for stretches in self.blocks() if self.chunks.links or relay.wants_summary else ():
            state = added[stretches[0][0]]
            for place in stretches[::-1] if reverse else stretches:
                if dy is None:
                    state = self.walk(place, state)[1][:, -1]
                else:
                    state = self.walk_back(place, (self.steps[place] * self.A).exp_(), dy, state)[1]
            added[stretches[0][0]] = state
        if relay.wants_summary:
            elapsed = None if reverse else self.outside(self.chunks.sum_by_segment(self.elapsed))
            relay.send(self.outside(self.chunks.summarize(added, self.decay, reverse)), elapsed)
        incoming = relay.receive()
        return self.chunks.carry(added, self.decay, None if incoming is None else self.inside(incoming), reverse)


def forward(inputs: ScanInputs, options: ScanOptions, segments: Segments, relay: Relay) -> tuple[Tensor, Gradients]:
    data = _Chunked(inputs, options, segments)
    entering, y = data.reaching(relay), torch.empty_like(data.x)
    for stretches in data.blocks():
        state = entering[stretches[0][0]]
        for place in stretches:
            _, states = data.walk(place, state)
            y[place], state = data.C[place].mT @ states, states[:, -1]
    if inputs.D is not None:
        y.addcmul_(data.x, inputs.D.to(data.dtype).reshape(data.groups, 1, -1))
    if inputs.z is not None:
        y *= F.silu(data.channels(inputs.z))
    return data.chunks.from_rows(y.flatten(2), inputs.x.dtype), (entering,)


def backward(
    inputs: ScanInputs,
    options: ScanOptions,
    segments: Segments,
    relay: Relay,
    entering: Tensor | None,
    kept: Gradients,
    dy: Tensor,
) -> Gradients:
    data, (chunk_states,) = _Chunked(inputs, options, segments), kept
    assert chunk_states is not None
    d_gated, z = data.channels(dy), None if inputs.z is None else data.channels(inputs.z)
    dy = d_gated if z is None else d_gated * F.silu(z)
    d_leaving = data.reaching(relay, dy)

    y, d_written, d_steps, dB, dC = (torch.empty_like(t) for t in (dy, dy, dy, data.B, data.C))
    dA = torch.zeros_like(data.A)
    for stretches in data.blocks():
        lanes = stretches[0][0]
        starts, d_state = [chunk_states[lanes]], d_leaving[lanes]
        for place in stretches[:-1]:
            starts.append(data.walk(place, starts[-1])[1][:, -1].clone())
        for place in stretches[::-1]:
            decays, states = data.walk(place, start := starts.pop())
            d_states, d_state = data.walk_back(place, decays, dy, d_state)
            if z is not None:
                y[place] = data.C[place].mT @ states
            dC[place] = (dy[place] @ states.mT).mT
            dB[place] = (data.written[place] @ d_states.mT).mT
            d_written[place] = data.B[place].mT @ d_states
            d_log_decays = decays.mul_(d_states)
            d_log_decays[:, 0] *= start
            d_log_decays[:, 1:] *= states[:, :-1]
            d_steps[place] = torch.mul(d_log_decays, data.A, out=states).sum(3, keepdim=True)
            dA += d_log_decays.mul_(data.steps[place]).sum((0, 1))

    def tokens(chunks: Tensor, like: Tensor) -> Tensor:
        return data.chunks.from_rows(chunks.flatten(2), like.dtype).view(like.shape)

    d_steps.addcmul_(d_written, data.x).mul_(data.channels(data.slope))
    dx, dD = d_written.mul_(data.steps), None
    if inputs.D is not None:
        skip = inputs.D.to(data.dtype).reshape(data.groups, 1, -1)
        dx.addcmul_(dy, skip)
        y.addcmul_(data.x, skip)
        dD = (dy * data.x).sum((0, 1)).flatten()
    return (
        tokens(dx, inputs.x),
        tokens(d_steps, inputs.dt),
        data.outside(dA[None])[0],
        tokens(dB, inputs.B),
        tokens(dC, inputs.C),
        dD,
        None if z is None or inputs.z is None else tokens(silu_backward(y.mul_(d_gated), z), inputs.z),
        None if inputs.dt_bias is None else d_steps.sum((0, 1)).flatten(),
    )
