"""Mamba-2's scan as matrix products inside chunks, with a state carried between them.

K chunks, Q tokens in each, R heads in each of G groups. Token j writes and token i reads. Tokens keep the caller's
layout, [K,Q,H,P], and B and C are [K,G,Q,N]: a product with a state takes the R heads of a group as one matrix.
Every pass takes a block of a few chunks at a time, so only states and results are ever held at full length.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.ops.backends.interface import Gradients, Relay, ScanInputs, ScanOptions, compute_dtype
from ssm_megatron.ops.backends.torch.blocks import blocks, sized_for_a_cache
from ssm_megatron.ops.backends.torch.chunking import Carry, chunking, fitted_size
from ssm_megatron.ops.backends.torch.products import matmul
from ssm_megatron.ops.backends.torch.slots import read_slots, write_slots, zero_padding
from ssm_megatron.ops.backends.torch.steps import Decays, silu_backward, step_sizes, step_slopes
from ssm_megatron.parallel.segments import Segments
from ssm_megatron.parallel.transitions import Decay


class _Chunked:
    """The inputs in chunks, and the products that forward and backward share."""

    def __init__(self, inputs: ScanInputs, options: ScanOptions, segments: Segments) -> None:
        self.dtype = dtype = compute_dtype(*inputs)
        self.chunks = chunks = chunking(segments, _chunk_size(inputs, options, segments), inputs.x.device)
        (heads, head_dim), (self.groups, state_size) = inputs.x.shape[2:], inputs.B.shape[2:]
        self.state_shape = (heads, head_dim, state_size)
        self.blocks = blocks(chunks.count, heads * chunks.size * max(chunks.size, head_dim), inputs.x.device)

        self.A = inputs.A.to(dtype)[:, None]
        self.D = None if inputs.D is None else inputs.D.to(dtype).reshape(heads, -1)
        self.x = chunks.rows(inputs.x, dtype)
        self.z = None if inputs.z is None else chunks.rows(inputs.z, dtype)
        self.B, self.C = (chunks.rows(t, dtype).transpose(1, 2).contiguous() for t in (inputs.B, inputs.C))
        self.scores = (self.C @ self.B.mT).tril_()[:, :, None]  # [K,G,1,i,j]

        # Factors are [K,H,Q].
        self.steps = chunks.rows(step_sizes(inputs.dt, inputs.dt_bias, options, dtype), dtype).mT.contiguous()
        self.decays = Decays(self.steps * self.A)
        self.written_within, self.written_onward = self.steps / self.decays.into, self.steps * self.decays.to_end

    def by_group(self, heads: Tensor) -> Tensor:
        """[K,H,...] to [K,G,R,...]."""
        return heads.unflatten(1, (self.groups, -1))

    def wide(self, tokens: Tensor) -> Tensor:
        """[K,Q,H,P] to [K,G,Q,RP]."""
        return tokens.reshape(*tokens.shape[:2], self.groups, -1).transpose(1, 2)

    def stacked(self, states: Tensor) -> Tensor:
        """[K,H,P,N] to [K,G,RP,N]."""
        return states.reshape(len(states), self.groups, -1, states.shape[-1])

    def read(self, keys: Tensor, states: Tensor) -> Tensor:
        """[K,Q,H,P]: each token's B or C times its chunk's state."""
        return matmul(keys, self.stacked(states).mT).transpose(1, 2).reshape(len(keys), -1, *self.state_shape[:2])

    def carry(self, tokens: Tensor, factors: Tensor, keys: Tensor, reverse: bool = False) -> Carry:
        """Each chunk adds the outer products of its scaled tokens and their keys."""
        carry = Carry(self.chunks, Decay(self.decays.total[..., None]), self.state_shape, reverse)
        for block in self.blocks:
            scaled = self.wide(tokens[block] * _by_token(factors[block]))
            matmul(scaled.mT, keys[block], out=self.stacked(carry.added[block]))
        return carry

    def outputs_within_chunks(self, relay: Relay | None = None) -> Tensor:
        y = self.x.new_empty(self.x.shape)
        for index, block in enumerate(self.blocks):
            if relay is not None and 2 * index >= len(self.blocks):
                relay.pass_on()
            weights = self.by_group(self.decays.between(block)).mul_(self.scores[block]).flatten(1, 2)
            sums = weights @ _by_head(self.x[block], self.written_within[block])
            own = torch.mul(sums.transpose(1, 2), _by_token(self.decays.into[block]), out=y[block])
            if self.D is not None:
                own.addcmul_(self.x[block], self.D)
        return y

    def add_outputs_of_states(self, y: Tensor, states: Tensor | None) -> Tensor:
        if states is not None:
            for block in self.blocks:
                y[block].addcmul_(self.read(self.C[block], states[block]), _by_token(self.decays.from_start[block]))
        return y


def _by_token(factors: Tensor) -> Tensor:
    """[K,H,Q] to [K,Q,H,1]."""
    return factors.mT[..., None]


def _by_head(tokens: Tensor, factors: Tensor) -> Tensor:
    """[K,Q,H,P] times [K,H,Q], as a contiguous [K,H,Q,P]. The scaling pays for the copy."""
    by_head = tokens.transpose(1, 2)
    return torch.mul(by_head, factors[..., None], out=by_head.new_empty(by_head.shape))


def _chunk_size(inputs: ScanInputs, options: ScanOptions, segments: Segments) -> int:
    if options.chunk_size:
        return min(options.chunk_size, Decays.LONGEST, max(1, segments.longest))
    if not sized_for_a_cache(inputs.x.device):
        return fitted_size(segments, 128)
    # A token's work within a chunk grows with Q, and its share of the work on states falls.
    return fitted_size(segments, 64 if inputs.x.shape[3] * inputs.B.shape[3] > 2**11 else 32)


def forward(inputs: ScanInputs, options: ScanOptions, segments: Segments, relay: Relay) -> tuple[Tensor, Gradients]:
    data = _Chunked(inputs, options, segments)
    chunks = data.chunks
    carry = data.carry(data.x, data.written_onward, data.B) if chunks.links or relay.wants_summary else None
    if carry is not None and relay.wants_summary:
        relay.send(carry.summary(), chunks.sum_by_segment(data.steps.sum(-1))[..., None, None])
    y = data.outputs_within_chunks(relay)
    entering = relay.receive()
    data.add_outputs_of_states(y, carry.finish(entering) if carry is not None and chunks.links else entering)
    if data.z is not None:
        y *= F.silu(data.z)
    return chunks.from_rows(y, inputs.x.dtype), (entering,)


def backward(
    inputs: ScanInputs, options: ScanOptions, segments: Segments, relay: Relay, kept: Gradients, dy: Tensor
) -> Gradients:
    data, (entering,) = _Chunked(inputs, options, segments), kept
    chunks = data.chunks
    d_gated = chunks.rows(dy, data.dtype)
    dy = d_gated if data.z is None else F.silu(data.z).mul_(d_gated)
    d_carry = None
    if chunks.links or relay.wants_summary:
        d_carry = data.carry(dy, data.decays.from_start, data.C, reverse=True)
        if relay.wants_summary:
            relay.send(d_carry.summary())

    paths = _Paths(data, dy)
    relay.pass_on()
    states = data.carry(data.x, data.written_onward, data.B).finish(entering) if chunks.links else entering
    if states is not None:
        paths.add_from_earlier_chunks(states)
    dz = None
    if data.z is not None:
        y = data.add_outputs_of_states(data.outputs_within_chunks(), states)
        dz = chunks.from_rows(silu_backward(y.mul_(d_gated), data.z), data.dtype)
    d_leaving = relay.receive()
    d_states = d_carry.finish(d_leaving) if d_carry is not None and chunks.links else d_leaving
    if d_states is not None:
        paths.add_to_later_chunks(states, d_states)

    # A token in no segment may hold anything, so its slope must not be multiplied by its zero gradient.
    slopes = chunks.rows(step_slopes(inputs.dt, inputs.dt_bias, options, data.dtype), data.dtype)
    d_dt = chunks.from_rows(paths.d_steps.addcmul_(paths.d_log_decay, data.A).mT * slopes, data.dtype)
    return (
        chunks.from_rows(paths.dx, inputs.x.dtype),
        d_dt,
        (paths.d_log_decay * data.steps).sum((0, 2)),
        chunks.from_rows(paths.dB.transpose(1, 2), inputs.B.dtype),
        chunks.from_rows(paths.dC.transpose(1, 2), inputs.C.dtype),
        None if inputs.D is None else paths.dD.sum(1) if inputs.D.dim() == 1 else paths.dD,
        dz,
        None if inputs.dt_bias is None else d_dt.sum((0, 1)),
    )


class _Paths:
    """Gradients, added up over the paths from a writing token to a reading one: first those inside a chunk.

    A token's log decay scales every path that starts before it and ends at or after it. Adding those paths up
    directly, not as a difference of running sums, keeps the gradient right beside a huge step.
    """

    def __init__(self, data: _Chunked, dy: Tensor) -> None:
        self.data, self.dy, decays = data, dy, data.decays
        self.dx, self.dD = dy.new_empty(dy.shape), dy.new_zeros(dy.shape[2:])
        self.d_steps, self.d_log_decay, d_scores = (torch.empty_like(t) for t in (data.steps, data.steps, data.scores))
        before = 1 - decays.causal  # [j,t]
        for block in data.blocks:
            x, scores, between = data.x[block], data.scores[block], data.by_group(decays.between(block))
            d_sums = _by_head(dy[block], decays.into[block])
            paths = data.by_group(d_sums @ _by_head(x, data.written_within[block]).mT).mul_(between)
            torch.sum(paths, 2, keepdim=True, out=d_scores[block])
            crossing = (paths.mul_(scores).flatten(1, 2) @ before).mul_(decays.causal)
            torch.sum(crossing, 2, out=self.d_log_decay[block])

            d_written = between.mul_(scores).flatten(1, 2).mT @ d_sums
            dx = torch.mul(d_written.transpose(1, 2), _by_token(data.written_within[block]), out=self.dx[block])
            torch.sum(d_written.mul_(x.transpose(1, 2)), 3, out=self.d_steps[block])
            if data.D is not None:
                dx.addcmul_(dy[block], data.D)
                self.dD += (dy[block] * x).sum((0, 1))
        self.d_steps /= decays.into
        d_scores = d_scores.squeeze(2).tril_()
        self.dB, self.dC = d_scores.mT @ data.C, d_scores @ data.B

    def add_from_earlier_chunks(self, states: Tensor) -> None:
        data, ending_at = self.data, torch.empty_like(self.d_steps)
        for block in data.blocks:
            d_read = self.dy[block] * _by_token(data.decays.from_start[block])
            self.dC[block].add_(matmul(data.wide(d_read), data.stacked(states[block])))
            ending_at[block] = data.read(data.C[block], states[block]).mul_(d_read).sum(3).mT
        self.d_log_decay += ending_at.flip(-1).cumsum(-1).flip(-1)

    def add_to_later_chunks(self, states: Tensor | None, d_states: Tensor) -> None:
        data, d_onward = self.data, torch.empty_like(self.d_steps)
        for block in data.blocks:
            x, onward = data.x[block], _by_token(data.written_onward[block])
            self.dB[block].add_(matmul(data.wide(x * onward), data.stacked(d_states[block])))
            d_written = data.read(data.B[block], d_states[block])
            self.dx[block].addcmul_(d_written, onward)
            d_onward[block] = d_written.mul_(x).sum(3).mT
            if states is not None:
                through = (states[block] * d_states[block]).sum((2, 3))
                self.d_log_decay[block].addcmul_(data.decays.total[block], through[..., None])
        self.d_steps.addcmul_(d_onward, data.decays.to_end)
        self.d_log_decay[..., 1:] += d_onward.mul_(data.written_onward).cumsum(-1)[..., :-1]


def step(state: Tensor, inputs: ScanInputs, options: ScanOptions, slots: Tensor | None) -> Tensor:
    x, dt, A, B, C, D, z, dt_bias = inputs
    dtype = compute_dtype(state, x, dt, A, B, C, D, z, dt_bias)
    dt_bias = None if dt_bias is None else _broadcastable(dt_bias, 2, dtype)
    steps = step_sizes(_broadcastable(dt, 3, dtype), dt_bias, options, dtype)
    B, C = (t.to(dtype).repeat_interleave(x.shape[1] // t.shape[1], 1) for t in (B, C))

    old = read_slots(state, slots)
    decay = torch.exp(steps[..., None] * _broadcastable(A, 3, dtype))
    new = (old * decay).addcmul_((steps * x)[..., None], B[:, :, None])
    y = (new @ C[..., None]).squeeze(-1)
    if D is not None:
        y.addcmul_(x, _broadcastable(D, 2, dtype))
    if z is not None:
        y *= F.silu(z.to(dtype))
    write_slots(state, slots, old, new)
    return zero_padding(y, slots).to(x.dtype)


def _broadcastable(values: Tensor, dims: int, dtype: torch.dtype) -> Tensor:
    """Adds trailing axes up to `dims` and undoes `expand`, so that a value shared by a head is worked on once."""
    distinct = values[tuple(slice(None) if stride else slice(1) for stride in values.stride())]
    return distinct.to(dtype)[(..., *[None] * (dims - values.dim()))]
