"""The delta rule as matrix products inside chunks, with a state that walks from one to the next.

Token j finds the error e = k . S - v, and adds -beta k e to the state. So in a chunk that the state S enters, with
`weights[i,j] = -beta[j] scores[i,j]` for the scores of decays.py and a row of q, k, v and e for each token,

    e = (I - key weights)^-1 ((k from_start) S - v)
    y = scale ((q from_start) S + (query weights) e)
    S' = total S + (-beta k to_end)^T e

Chunks have Q tokens, and are taken a block of N at a time. Its M matrices are one for each chunk and value head.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ssm_megatron.ops.backends.interface import Gradients, Relay, compute_dtype
from ssm_megatron.ops.backends.torch.blocks import blocks, sized_for_a_cache
from ssm_megatron.ops.backends.torch.chunking import chunking, fitted_size
from ssm_megatron.ops.backends.torch.slots import read_slots, write_slots, zero_padding
from ssm_megatron.ops.delta.decays import ChannelDecay, HeadDecay
from ssm_megatron.ops.delta.interface import NORM_EPS, DeltaInputs, DeltaOptions
from ssm_megatron.ops.delta.schedule import schedule
from ssm_megatron.ops.delta.triangles import inverse_of_identity_minus
from ssm_megatron.parallel.segments import Segments

_LONGEST_CHUNK = 64  # rounding grows with a chunk's length where beta is near 2 and keys repeat
_QUERIES, _KEYS, _BOTH = slice(0, 1), slice(1, 2), slice(0, 2)  # of a block's readers


class _Chunked:
    """The inputs as [chunks,Q,heads,channels]. A walking state is [segments x H,K,V], in the schedule's order."""

    def __init__(self, inputs: DeltaInputs, options: DeltaOptions, segments: Segments) -> None:
        v, q, k, beta, log_decay = inputs
        self.options, self.dtype, self.size = options, compute_dtype(*inputs), _chunk_size(inputs, options, segments)
        self.chunks, self.schedule = chunking(segments, self.size, v.device), schedule(segments, self.size, v.device)
        self.heads, self.key_size, self.value_size = v.shape[2], k.shape[3], v.shape[3]
        log_decay = torch.zeros_like(beta) if log_decay is None else log_decay
        self.v, self.q, self.k, self.beta, self.log_decay = map(self.rows, (v, q, k, beta, log_decay))

    def rows(self, tokens: Tensor) -> Tensor:
        return self.chunks.rows(tokens if tokens.dim() == 4 else tokens[..., None], tokens.dtype)

    def blocks(self) -> Iterator["_Block"]:
        widest = max(self.key_size, self.value_size, self.size)
        each = self.heads * (2 * self.size * widest + self.key_size * self.value_size)
        return (_Block(self, block) for block in blocks(self.chunks.count, each, self.v.device))

    def start(self, states: Tensor | None, extra_columns: int = 0) -> Tensor:
        """A walking state, from `states` [S,H,K,V] or from zeros."""
        if states is not None:
            return states[self.schedule.by_length].contiguous().flatten(0, 1)
        shape = (len(self.chunks.segments) * self.heads, self.key_size, self.value_size + extra_columns)
        return self.v.new_zeros(shape, dtype=self.dtype)

    def finish(self, state: Tensor) -> Tensor:
        return state.unflatten(0, (-1, self.heads))[self.schedule.places]


class _Block:
    """All that does not depend on the state, and the walks of a state and of its gradient through these chunks."""

    def __init__(self, data: _Chunked, block: slice) -> None:
        self.data, self.chunks, self.steps = data, data.schedule.chunks(block), data.schedule.steps(block, data.heads)
        shape = (block.stop - block.start, data.k.shape[2], 2, data.size, data.key_size)
        self.readers = data.k.new_empty(shape, dtype=data.dtype)
        self.readers[:, :, 0], self.readers[:, :, 1] = (t[self.chunks].transpose(1, 2) for t in (data.q, data.k))
        self.inverse_norms = _inverse_norms(self.readers) if data.options.normalize_qk else None
        if self.inverse_norms is not None:
            self.readers *= self.inverse_norms

        log_decay = self.take(data.log_decay)
        self.decay = HeadDecay(log_decay) if log_decay.shape[2] == 1 else ChannelDecay(log_decay)
        self.scores = self.decay.scores(self.readers)
        self.rates = -self.take(data.beta)  # [M,Q,1]
        self.inverse = inverse_of_identity_minus(self.scores[:, 1] * self.rates.mT)

    def take(self, rows: Tensor) -> Tensor:
        """This block's part of [chunks,Q,H,channels], as a new [M,Q,channels]."""
        own = rows[self.chunks].transpose(1, 2)
        return own.new_empty(own.shape, dtype=self.data.dtype).copy_(own).flatten(0, 1)

    def put(self, rows: Tensor, values: Tensor) -> None:
        by_head = values.reshape(len(self.readers), -1, *values.shape[-2:])
        rows[self.chunks] = by_head.transpose(1, 2).to(rows.dtype)

    def scaled(self, factors: Tensor, which: slice) -> Tensor:
        """Those readers times each head's `factors`: [M,2Q or Q,K]."""
        by_key_head = factors.unflatten(0, (*self.readers.shape[:2], -1, 1))
        return (self.readers[:, :, None, which] * by_key_head).reshape(len(factors), -1, self.data.key_size)

    def walk(self, state: Tensor, with_queries: bool = False, states: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Advances `state`, and fills `states` with what enters each chunk. Returns the queries' reads and the errors.

        Columns of the state beyond V have values of zero.
        """
        v, size, total = self.take(self.data.v), self.data.size, self.decay.total
        readers = self.scaled(self.decay.from_start, _BOTH if with_queries else _KEYS)
        writers = self.scaled(self.decay.to_end * self.rates, _KEYS).mT
        reads, errors = (v.new_empty(len(v), rows, state.shape[2]) for rows in (readers.shape[1], size))
        for own, held in self.steps:
            current = state[held]
            if states is not None:
                states[own] = current
            missed = torch.bmm(readers[own], current, out=reads[own])[:, -size:]
            missed[..., : v.shape[2]].sub_(v[own])
            torch.bmm(self.inverse[own], missed, out=errors[own])
            torch.baddbmm(current.mul_(total[own]), writers[own], errors[own], out=current)
        return reads[:, :-size], errors

    def reads(self, states: Tensor) -> Tensor:
        """The queries', of the state that enters each chunk."""
        return torch.bmm(self.scaled(self.decay.from_start, _QUERIES), states)

    def outputs(self, reads: Tensor, errors: Tensor) -> Tensor:
        scale = self.data.options.scale
        return torch.baddbmm(reads, self.scores[:, 0] * self.rates.mT, errors, beta=scale, alpha=scale)

    def with_entering(self, outputs: Tensor, entering: Tensor) -> Tensor:
        """From the outputs of a walk that began with [0 | I], whose further columns are how they read that state."""
        y, readers = outputs.split([self.data.value_size, self.data.key_size], 2)
        for own, held in self.steps:
            y[own] += torch.bmm(readers[own], entering[held])
        return y

    def states_and_errors(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """A `walk` that keeps the state that enters each chunk."""
        states = state.new_empty(len(self.rates), *state.shape[1:])
        return states, self.walk(state, states=states)[1]

    def walk_back(self, d_state: Tensor, dy: Tensor, d_states: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The reverse of `walk`. Returns the reads' gradient [M,2Q,V], and the decayed readers that made them."""
        dy, size, total = self.take(dy), self.data.size, self.decay.total
        readers = self.scaled(self.decay.from_start, _BOTH)
        writers = self.scaled(self.decay.to_end * self.rates, _KEYS)
        d_reads = dy.new_empty(len(dy), 2 * size, dy.shape[2])
        torch.mul(dy, self.data.options.scale, out=d_reads[:, :size])
        d_errors = torch.bmm((self.scores[:, 0] * self.rates.mT).mT, d_reads[:, :size])
        for own, held in reversed(self.steps):
            current, d_own = d_state[held], d_errors[own]
            if d_states is not None:
                d_states[own] = current
            d_reads[own, size:] = torch.bmm(
                self.inverse[own].mT, torch.baddbmm(d_own, writers[own], current, out=d_own)
            )
            torch.baddbmm(current.mul_(total[own]), readers[own].mT, d_reads[own], out=current)
        return d_reads, readers

    def gradients(self, d_state: Tensor, dy: Tensor, states: Tensor, errors: Tensor) -> tuple[Tensor, ...]:
        """In the order of the inputs."""
        decay, rates, d_states = self.decay, self.rates, torch.empty_like(states)
        d_reads, readers = self.walk_back(d_state, dy, d_states)
        d_readers, d_weights = (torch.bmm(d_reads, t.mT).unflatten(1, (2, -1)) for t in (states, errors))
        d_writers, readers = torch.bmm(errors, d_states.mT), readers.view(d_readers.shape)

        d_from = (d_readers[:, 0] * readers[:, 0]).addcmul_(d_readers[:, 1], readers[:, 1])
        d_from[:, -1] += d_states.mul_(states).sum(2).mul_(decay.total[..., 0])
        d_to = self.scaled(decay.to_end, _KEYS).mul_(d_writers)
        d_rates = (d_weights * self.scores).flatten(1, 2).sum(1).add_(d_to.sum(2))[..., None]
        d_readers.mul_(decay.from_start[:, None])[:, 1].addcmul_(d_writers, decay.to_end * rates)
        d_scores = d_weights.mul_(rates.mT[:, None])
        d_readers, d_log_decay = decay.backward(
            self.readers, self.scores, d_scores, d_readers, d_from, d_to.mul_(rates)
        )

        if self.inverse_norms is not None:
            along = (d_readers * self.readers).sum(-1, keepdim=True)
            d_readers.addcmul_(self.readers, along, value=-1).mul_(self.inverse_norms)
        return -d_reads[:, self.data.size :], d_readers[:, :, 0], d_readers[:, :, 1], -d_rates, d_log_decay


def _inverse_norms(vectors: Tensor) -> Tensor:
    norms = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return torch.rsqrt(norms.mul_(norms).add_(NORM_EPS))


def _chunk_size(inputs: DeltaInputs, options: DeltaOptions, segments: Segments) -> int:
    """A power of two."""
    # A token's work within a chunk grows with Q, and its share of the passes over states falls.
    is_small = sized_for_a_cache(inputs.v.device) and inputs.k.shape[3] * inputs.v.shape[3] <= 2**12
    largest = min(options.chunk_size or (32 if is_small else 64), _LONGEST_CHUNK)
    return 1 << min(largest.bit_length() - 1, (fitted_size(segments, largest) - 1).bit_length())


def forward(inputs: DeltaInputs, options: DeltaOptions, segments: Segments, relay: Relay) -> tuple[Tensor, Gradients]:
    data = _Chunked(inputs, options, segments)
    y = data.v.new_empty(data.v.shape)
    fill = _outputs_across_ranks if relay.wants_summary and not relay.is_local else _outputs
    entering = fill(y, data, relay)
    return data.chunks.from_rows(y, y.dtype), (entering,)


def _outputs(y: Tensor, data: _Chunked, relay: Relay) -> Tensor | None:
    """Fills `y`, and returns the entering state."""
    state = data.start(entering := relay.receive())
    for block in data.blocks():
        block.put(y, block.outputs(*block.walk(state, with_queries=True)))
    if relay.wants_summary:
        relay.result = data.finish(state)
    return entering


def _outputs_across_ranks(y: Tensor, data: _Chunked, relay: Relay) -> Tensor | None:
    """The same, by a walk that needs no entering state.

    The walk is linear. So what it makes of the identity, with no values, is the matrix that multiplies an entering
    state, both on its way to the leaving state and on its way to each output.
    """
    ahead, state = list(data.blocks()), data.start(None, data.key_size)
    state[..., data.value_size :].diagonal(0, 1, 2).fill_(1)
    # The later blocks' outputs are made while the two rounds run. Keeping every block's states would raise the peak.
    early, late = ahead[: len(ahead) // 2], ahead[len(ahead) // 2 :]
    outputs = [block.outputs(*block.walk(state, with_queries=True)) for block in early]
    pending = [block.states_and_errors(state) for block in late]
    relay.send(*data.finish(state).split([data.value_size, data.key_size], 3))
    pending = [(block.reads(states), errors) for block, (states, errors) in zip(late, pending, strict=True)]
    relay.pass_on()
    outputs += [block.outputs(*pending.pop(0)) for block in late]

    state = data.start(entering := relay.receive())
    for block, own in zip(ahead, outputs, strict=True):
        block.put(y, block.with_entering(own, state))
    return entering


def backward(
    inputs: DeltaInputs, options: DeltaOptions, segments: Segments, relay: Relay, kept: Gradients, dy: Tensor
) -> Gradients:
    data, (entering,) = _Chunked(inputs, options, segments), kept
    ahead, dy = list(data.blocks()), data.rows(dy)
    if relay.wants_summary and not relay.is_local:
        d_state = data.start(None)
        for block in reversed(ahead):
            block.walk_back(d_state, dy)
        relay.send(data.finish(d_state))

    state, recomputed = data.start(entering), []
    for index, block in enumerate(ahead):
        if 2 * index >= len(ahead):
            relay.pass_on()
        recomputed.append(block.states_and_errors(state))

    d_state = data.start(relay.receive())
    found = [t.new_empty(t.shape) for t in (data.v, data.q, data.k, data.beta, data.log_decay)]
    while ahead:
        block = ahead.pop()
        for rows, gradient in zip(found, block.gradients(d_state, dy, *recomputed.pop()), strict=True):
            block.put(rows, gradient)
    if relay.wants_summary and relay.is_local:
        relay.result = data.finish(d_state)
    return tuple(
        None if given is None else data.chunks.from_rows(rows, rows.dtype).view(given.shape)
        for given, rows in zip(inputs, found, strict=True)
    )


def step(state: Tensor, inputs: DeltaInputs, options: DeltaOptions, slots: Tensor | None) -> Tensor:
    v, q, k, beta, log_decay = inputs
    dtype = compute_dtype(state, *inputs)
    keys = torch.stack([k.to(dtype), q.to(dtype)], 2)
    if options.normalize_qk:
        keys *= _inverse_norms(keys)
    k, q = keys.repeat_interleave(v.shape[1] // k.shape[1], 1).split(1, 2)  # [B,H,1,K]

    old = read_slots(state, slots)
    new = old.to(dtype, copy=True) if log_decay is None else old * log_decay.to(dtype).exp().reshape(*beta.shape, -1, 1)
    new.addcmul_(k.mT, (v[:, :, None] - k @ new).mul_(beta[..., None, None]))
    y = (q @ new).squeeze(2).mul_(options.scale)
    write_slots(state, slots, old, new)
    return zero_padding(y, slots).to(v.dtype)
