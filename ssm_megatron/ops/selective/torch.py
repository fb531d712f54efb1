"""Mamba-1's scan. Its decay differs for each state element, so there is no product form to use.

Chunks advance side by side, one token at a time. Only a few chunks over a stretch of a few tokens have their
states written out at once. K chunks of Q tokens, T tokens in a stretch, G groups of c channels; a state is [G,N,c].
Tensors of tokens are [Q,K,...], so that one token's states are contiguous.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.ops.backends.interface import Gradients, Relay, ScanInputs, ScanOptions, compute_dtype
from ssm_megatron.ops.backends.torch.blocks import sized_for_a_cache
from ssm_megatron.ops.backends.torch.chunking import Carry, chunking, fitted_size
from ssm_megatron.ops.backends.torch.steps import exponential, silu_backward, step_sizes, step_slopes
from ssm_megatron.parallel.segments import Segments
from ssm_megatron.parallel.transitions import Decay

_CPU_STRETCH, _ACCELERATOR_STRETCH = 24, 16
# State elements that one operation advances: enough to hide its cost on a CPU, or to fill an accelerator.
_CPU_WIDTH, _ACCELERATOR_WIDTH = 2**14, 2**22

_Tile = tuple[slice, slice]  # tokens, chunks


class _Scratch:
    """Room for a stretch [T,K,G,N,c]. It is reused, as taking a token's view costs about as much as advancing it."""

    def __init__(self, whole: Tensor) -> None:
        self.whole, self.by_token = whole, whole.flatten(1).unbind()


def _advance(states: tuple[Tensor, ...], decays: tuple[Tensor, ...]) -> None:
    """Adds to each state but the first its decay times the state before it, in order."""
    if states[0].device.type == "cpu" and decays:  # there `foreach` is the loop below, without Python
        torch._foreach_addcmul_(states[1:], decays, states[:-1])
        return
    for earlier, decay, later in zip(states[:-1], decays, states[1:], strict=True):
        later.addcmul_(decay, earlier)


class _Chunked:
    def __init__(self, inputs: ScanInputs, options: ScanOptions, segments: Segments) -> None:
        self.dtype = dtype = compute_dtype(*inputs)
        self.groups, device = inputs.B.shape[2], inputs.x.device
        on_cpu = sized_for_a_cache(device)
        width, stretch = (_CPU_WIDTH, _CPU_STRETCH) if on_cpu else (_ACCELERATOR_WIDTH, _ACCELERATOR_STRETCH)
        lanes = max(1, width // inputs.A.numel())
        # A segment of several chunks is walked twice, so cut no finer than it takes to fill the lanes.
        size = fitted_size(segments, max(256, -(-segments.tokens // lanes)))
        self.chunks = chunking(segments, size, device)
        self.blocks = [slice(first, first + lanes) for first in range(0, self.chunks.count, lanes)]
        stretches = [slice(start, start + stretch) for start in range(0, size, stretch)]
        # Forward keeps the state that enters each leg. A leg has at least N tokens, so those are no larger than x.
        in_leg = -(-inputs.A.shape[1] // stretch)
        self.legs = [stretches[first : first + in_leg] for first in range(0, len(stretches), in_leg)]
        self._stretches = stretches
        self._scratch: dict[tuple[str, torch.Size], _Scratch] = {}

        self.A = self.inside(inputs.A[None].to(dtype))[0]
        scale, self._exp_ = exponential(device)
        self._rates = self.A * scale
        self.steps = self.channels(step_sizes(inputs.dt, inputs.dt_bias, options, dtype))
        self.x = self.channels(inputs.x)
        self.B, self.C = (self.chunks.rows(t, dtype).transpose(0, 1)[..., None] for t in (inputs.B, inputs.C))
        self.written = self.steps * self.x

    def channels(self, tokens: Tensor) -> Tensor:
        """[B,L,C] to [Q,K,G,1,c]."""
        return self.chunks.rows(tokens, self.dtype).transpose(0, 1).unflatten(2, (self.groups, 1, -1))

    def tokens(self, chunks: Tensor, like: Tensor) -> Tensor:
        """[Q,K,...] to the shape and type of `like`."""
        return self.chunks.from_rows(chunks.flatten(2).transpose(0, 1), like.dtype).view(like.shape)

    def inside(self, states: Tensor) -> Tensor:
        """[S,C,N] to [S,G,N,c]."""
        return states.unflatten(1, (self.groups, -1)).mT.contiguous()

    def outside(self, states: Tensor) -> Tensor:
        return states.mT.flatten(1, 2)

    def product(self, name: str, by_channel: Tensor, by_element: Tensor) -> _Scratch:
        """It lasts until the next product of that name."""
        if (key := (name, by_channel.shape)) not in self._scratch:
            self._scratch[key] = _Scratch(by_channel.new_empty(*by_channel.shape[:2], *self.A.shape))
        torch.mul(by_channel, by_element, out=self._scratch[key].whole)
        return self._scratch[key]

    def decays(self, tile: _Tile) -> _Scratch:
        decays = self.product("decays", self.steps[tile], self._rates)
        self._exp_(decays.whole)
        return decays

    def walk(self, tile: _Tile, decays: _Scratch, state: Tensor) -> Tensor:
        """The states of a stretch, from the one that enters it."""
        states = self.product("states", self.written[tile], self.B[tile])
        _advance((state.flatten(), *states.by_token), decays.by_token)
        return states.whole

    def walk_back(self, tile: _Tile, decays: _Scratch, dy: Tensor, d_state: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of a stretch's states and of the state that enters it."""
        d_states = self.product("d_states", dy[tile], self.C[tile])
        d_states.by_token[-1].add_(d_state.flatten())
        _advance(d_states.by_token[::-1], decays.by_token[:0:-1])
        return d_states.whole, d_states.whole[0] * decays.whole[0]

    def after(self, tile: _Tile, state: Tensor) -> Tensor:
        return self.walk(tile, self.decays(tile), state)[-1].clone()

    def reaching(self, relay: Relay, dy: Tensor | None = None) -> Tensor:
        """The state that enters each chunk or, given `dy`, the gradient of the one that leaves it."""
        total_step, reverse = self.steps.sum(0), dy is not None
        carry = Carry(self.chunks, Decay(self._exp_(total_step * self._rates)), self.A.shape, reverse)
        for lanes in self.blocks if self.chunks.links or relay.wants_summary else ():
            state = carry.added[lanes].zero_()
            for stretch in self._stretches[::-1] if reverse else self._stretches:
                tile = (stretch, lanes)
                state = self.after(tile, state) if dy is None else self.walk_back(tile, self.decays(tile), dy, state)[1]
            carry.added[lanes] = state
        if relay.wants_summary:
            relay.send(
                self.outside(carry.summary()), None if reverse else self.outside(self.chunks.sum_by_segment(total_step))
            )
        incoming = relay.receive()
        return carry.finish(None if incoming is None else self.inside(incoming))


def forward(inputs: ScanInputs, options: ScanOptions, segments: Segments, relay: Relay) -> tuple[Tensor, Gradients]:
    data = _Chunked(inputs, options, segments)
    entering, y = data.reaching(relay), torch.empty_like(data.x)
    leg_states = entering.new_empty(len(data.legs), *entering.shape)
    for lanes in data.blocks:
        state = entering[lanes]
        for leg, stretches in enumerate(data.legs):
            leg_states[leg, lanes] = state
            for tile in ((stretch, lanes) for stretch in stretches):
                states = data.walk(tile, data.decays(tile), state)
                y[tile], state = data.C[tile].mT @ states, states[-1].clone()
    if inputs.D is not None:
        y.addcmul_(data.x, inputs.D.to(data.dtype).reshape(data.groups, 1, -1))
    if inputs.z is not None:
        y *= F.silu(data.channels(inputs.z))
    return data.tokens(y, inputs.x), (leg_states,)


def backward(
    inputs: ScanInputs, options: ScanOptions, segments: Segments, relay: Relay, kept: Gradients, dy: Tensor
) -> Gradients:
    data, (leg_states,) = _Chunked(inputs, options, segments), kept
    assert leg_states is not None
    d_gated, z = data.channels(dy), None if inputs.z is None else data.channels(inputs.z)
    dy = d_gated if z is None else F.silu(z).mul_(d_gated)
    d_leaving = data.reaching(relay, dy)

    y, d_written, d_steps, dB, dC = (torch.empty_like(t) for t in (dy, dy, dy, data.B.mT, data.C.mT))
    dA = torch.zeros_like(data.A)
    for lanes in data.blocks:
        d_state = d_leaving[lanes]
        for leg in reversed(range(len(data.legs))):
            tiles, starts = [(stretch, lanes) for stretch in data.legs[leg]], [leg_states[leg, lanes]]
            for tile in tiles[:-1]:
                starts.append(data.after(tile, starts[-1]))
            for tile, start in zip(tiles[::-1], starts[::-1], strict=True):
                decays = data.decays(tile)
                states = data.walk(tile, decays, start)
                if z is not None:
                    y[tile] = data.C[tile].mT @ states
                dC[tile] = dy[tile] @ states.mT
                d_states, d_state = data.walk_back(tile, decays, dy, d_state)
                dB[tile] = data.written[tile] @ d_states.mT
                d_written[tile] = data.B[tile].mT @ d_states
                d_log_decays = d_states.mul_(decays.whole)
                d_log_decays[0].mul_(start)
                d_log_decays[1:].mul_(states[:-1])
                d_steps[tile] = torch.mul(d_log_decays, data.A, out=states).sum(3, keepdim=True)
                dA += d_log_decays.mul_(data.steps[tile]).sum((0, 1))

    slopes = data.channels(step_slopes(inputs.dt, inputs.dt_bias, options, data.dtype))
    d_steps.addcmul_(d_written, data.x).mul_(slopes)
    dx, dD = d_written.mul_(data.steps), None
    if inputs.D is not None:
        skip = inputs.D.to(data.dtype).reshape(data.groups, 1, -1)
        dx.addcmul_(dy, skip)
        dD = (dy * data.x).sum((0, 1)).flatten()
        if z is not None:
            y.addcmul_(data.x, skip)
    return (
        data.tokens(dx, inputs.x),
        data.tokens(d_steps, inputs.dt),
        data.outside(dA[None])[0],
        data.tokens(dB, inputs.B),
        data.tokens(dC, inputs.C),
        dD,
        None if z is None or inputs.z is None else data.tokens(silu_backward(y.mul_(d_gated), z), inputs.z),
        None if inputs.dt_bias is None else d_steps.sum((0, 1)).flatten(),
    )
