"""Launches Mamba-3's scan. The torch backend explains how it becomes Mamba-2's."""

import math
from typing import Any

import torch
from torch import Tensor

from ssm_megatron.capture import table_cache
from ssm_megatron.ops.backends.interface import Gradients, Relay
from ssm_megatron.ops.backends.triton.platform import grid
from ssm_megatron.ops.backends.triton.tables import (
    chunk_table,
    contiguous,
    gradient_of,
    like,
    strided,
    with_adjacent_channels,
    with_strides,
)
from ssm_megatron.ops.backends.triton.tiles import cdiv, power_of_2, product_type
from ssm_megatron.ops.backends.triton.tuning import choose
from ssm_megatron.ops.mamba3.interface import Mamba3Inputs, Mamba3Options
from ssm_megatron.ops.mamba3.transition import effect_of, turned
from ssm_megatron.ops.mamba3.triton import tiles
from ssm_megatron.ops.mamba3.triton.step_kernels import mamba3_step
from ssm_megatron.ops.mamba3.triton.table_kernels import SUMS, WHOLE_TURN, gather_token_gradients, tabulate_spans
from ssm_megatron.ops.mamba3.triton.turn_kernels import sum_turned_gradients, turn_keys
from ssm_megatron.ops.mamba3.triton.walk_kernels import span_key_gradients, summarize_spans, walk_ranks
from ssm_megatron.ops.ssd.triton.summary_kernels import pass_states
from ssm_megatron.ops.ssd.triton.tiles import LONGEST_CHUNK, ssd_chunk_size
from ssm_megatron.parallel.segments import Segments, device_table

_PASS_BLOCK = 512
_HEAD_BLOCK = 16
_STEP_ELEMENTS = 4096  # of the state, in a decode step's tile


class _Launcher:
    """The buffers and arguments that the kernels have in common."""

    table: Tensor
    turns: Tensor

    def __init__(self, inputs: Mamba3Inputs, options: Mamba3Options, segments: Segments, kept: Any = None) -> None:
        self.segments, self.device = segments, inputs.x.device
        self.ranks, self.heads, self.head_dim = inputs.x.shape[2:]
        (self.groups, self.state_size), self.pairs = inputs.B.shape[3:], inputs.angles.shape[2]
        self.x, self.z = (
            with_adjacent_channels(inputs.x),
            None if inputs.z is None else with_adjacent_channels(inputs.z),
        )
        self.factors = [with_adjacent_channels(t) for t in (inputs.dt, inputs.A, inputs.trapezoid)]
        self.turning = [with_adjacent_channels(t) for t in (inputs.B, inputs.C, inputs.angles)]
        self.D, self.biases = contiguous(inputs.D), (contiguous(inputs.B_bias), contiguous(inputs.C_bias))

        dtype = torch.promote_types(inputs.x.dtype, torch.promote_types(inputs.B.dtype, inputs.C.dtype))
        self.tiles = own = tiles.mamba3_tiles(self.state_size, dtype)
        self.choice = choose(tiles.Mamba3Trial, tiles.mamba3_candidates(own), inputs._asdict())
        self.blocks, self.parts, span = cdiv(self.head_dim, own.head), own.state // own.part, own.rows // self.ranks
        size = options.chunk_size or ssd_chunk_size(segments, self.heads * self.blocks, span)
        self.chunks = chunk_table(segments, cdiv(min(size, LONGEST_CHUNK), span) * span, span, self.device)
        self.spans = chunk_table(segments, span, span, self.device)
        self.splits = tiles.mamba3_splits(self.spans.chunks * self.groups * self.parts, self.heads // self.groups)
        self.sizes = {"H": self.heads, "R": self.ranks, "ROWS": own.table_rows, "TILE": own.rows}

        self.table, self.turns = self._tabulate() if kept is None else kept
        self.keys = self.x.new_empty(self.spans.chunks, self.heads, 2, own.rows, own.state, dtype=dtype)
        self.by_split(turn_keys, [], self.keys)

    def _tabulate(self) -> tuple[Tensor, Tensor]:
        table = self.floats(self.spans.chunks, self.heads, self.tiles.table_rows + 2, self.tiles.rows)
        turns = self.x.new_zeros(self.heads, self.pairs, self.spans.chunks + 1, dtype=torch.int64)
        grid(tabulate_spans, self.spans.chunks * cdiv(self.heads, _HEAD_BLOCK))(
            *(*strided(*self.factors, self.turning[2]), turns, turns.shape[2], table, self.spans.entries),
            **self.sizes,
            F=self.pairs,
            BLOCK_H=_HEAD_BLOCK,
            BLOCK_F=power_of_2(self.pairs),
        )
        return table, turns.cumsum_(2)

    def floats(self, *shape: int) -> Tensor:
        return self.x.new_empty(shape, dtype=torch.float32)

    def segment_angles(self) -> Tensor:
        """[S,H,F]."""
        turns = self.turns.index_select(2, self.spans.first).diff().permute(2, 0, 1)
        return (turns & (WHOLE_TURN.value - 1)).float() * (math.tau / WHOLE_TURN.value)

    def by_chunk(self, kernel: Any, tokens: Gradients, *arguments: Any, **constants: Any) -> None:
        chunks = self.spans if kernel is span_key_gradients else self.chunks
        grid(kernel, chunks.chunks * self.heads * self.blocks)(
            *(*strided(*tokens), *arguments, self.keys, self.table, chunks.entries),
            **(self.sizes | product_type(self.tiles.dtype) | self.choice[kernel.__name__] | constants),
            P=self.head_dim,
            N=self.state_size,
            BLOCK_P=self.tiles.head,
            BLOCK_N=self.tiles.state,
            num_stages=1,
        )

    def by_split(self, kernel: Any, tokens: list[Tensor], *arguments: Any, **constants: Any) -> None:
        grid(kernel, self.spans.chunks * self.groups * self.splits * self.parts)(
            *(*strided(*self.turning, *tokens), *arguments, *self.biases),
            *(self.turns, self.turns.shape[2], self.table, self.spans.entries, self.splits),
            **(self.sizes | self.choice[kernel.__name__] | constants),
            G=self.groups,
            N=self.state_size,
            F=self.pairs,
            BLOCK_N=self.tiles.state,
            PART=self.tiles.part,
            num_stages=1,
        )

    def reaching(self, states: Tensor | None, gaps: Tensor | None, incoming: Tensor | None) -> tuple[Any, ...]:
        """Without `states` the kernels get a pointer that they do not follow."""
        linked = (self.table, self.table, 0) if states is None else (states, gaps, 1)
        return *linked, contiguous(incoming), _unit_rates(self.heads, self.device)

    def summarize(self, relay: Relay, values: Tensor, reverse: bool) -> tuple[Tensor | None, Tensor | None]:
        """As Mamba-2's. States are turned to the angles of their segment's start, but travel at those of their own."""
        chunks, count, whole = self.chunks.chunks, len(self.segments), relay.wants_summary
        if chunks == count and not whole:
            return None, None
        states = self.floats(chunks, self.heads, self.head_dim, self.state_size)
        log_decays, gaps = self.floats(chunks, self.heads), self.floats(chunks, self.heads)
        self.by_chunk(summarize_spans, (values,), states, log_decays, int(whole), REVERSE=reverse)

        summary, total = (self.floats(count, *t.shape[1:]) for t in (states, gaps)) if whole else (None, None)
        size = self.head_dim * self.state_size
        grid(pass_states, count * self.heads * cdiv(size, _PASS_BLOCK))(
            *(states, log_decays, gaps, _unit_rates(self.heads, self.device), self.chunks.first, summary, total),
            *(self.heads, size, reverse, _PASS_BLOCK),
        )
        if summary is not None and reverse:
            relay.send(summary)
        elif summary is not None and total is not None:
            effect = effect_of(total, self.segment_angles())
            relay.send(turned(summary, -effect[..., 1:]), effect)
        return (states, gaps) if chunks > count else (None, None)


@table_cache(8)
def _unit_rates(heads: int, device: torch.device) -> Tensor:
    """Mamba-2's kernels multiply a sum of steps by a head's rate, and here those sums are log decays already."""
    return device_table([1] * heads, device, torch.float32)


def forward(inputs: Mamba3Inputs, options: Mamba3Options, segments: Segments, relay: Relay) -> tuple[Tensor, Gradients]:
    launcher = _Launcher(inputs, options, segments)
    states, gaps = launcher.summarize(relay, launcher.x, reverse=False)
    y, entering = like(launcher.x, segments), relay.receive()
    tokens = (launcher.x, y, launcher.z, None, None)
    launcher.by_chunk(walk_ranks, tokens, launcher.D, None, *launcher.reaching(states, gaps, entering), REVERSE=False)
    return y.view(inputs.x.shape), (launcher.table, launcher.turns, states, gaps, entering)


def backward(
    inputs: Mamba3Inputs, options: Mamba3Options, segments: Segments, relay: Relay, kept: Gradients, dy: Tensor
) -> Gradients:
    launcher = _Launcher(inputs, options, segments, kept[:2])
    x, z, dy, own = launcher.x, launcher.z, with_adjacent_channels(dy), launcher.tiles
    spans, heads, blocks = launcher.spans.chunks, launcher.heads, launcher.blocks
    span_states = x.new_empty(spans, heads, launcher.head_dim, launcher.state_size, dtype=own.dtype)
    replay, dz = (launcher.D, span_states, *launcher.reaching(*kept[2:])), None
    if z is not None:
        dz, gated, dy = gradient_of(z, segments, options.gradient_out.get("z")), dy, like(dy, segments)
        launcher.by_chunk(walk_ranks, (x, dz, z, gated, dy), *replay, REVERSE=False)
    d_states, gaps = launcher.summarize(relay, dy, reverse=True)
    if z is None:  # then the exchange runs beside it
        launcher.by_chunk(walk_ranks, (x, None, None, None, None), *replay, REVERSE=False)
    if (d_leaving := relay.receive()) is not None:
        d_leaving = turned(d_leaving, launcher.segment_angles()[:, :, None])

    dx = gradient_of(x, segments, options.gradient_out.get("x"))
    d_span_states, d_reaching = (
        x.new_empty(span_states.shape, dtype=own.dtype),
        launcher.reaching(d_states, gaps, d_leaving),
    )
    launcher.by_chunk(walk_ranks, (dy, dx, None, None, None), launcher.D, d_span_states, *d_reaching, REVERSE=True)
    d_keys = x.new_empty(spans, heads, blocks, 2, own.rows, own.state, dtype=own.dtype)
    sums = launcher.floats(spans, heads, blocks, SUMS.value, own.rows)
    crossing = launcher.floats(spans, heads, blocks, own.state // 2)
    results = (d_keys, sums, crossing)
    launcher.by_chunk(span_key_gradients, (x, dy), span_states, d_span_states, *results, PART=min(64, own.state))
    del replay, span_states, d_span_states, launcher.keys

    new = x.new_zeros if segments.has_gaps else x.new_empty
    widths = (launcher.turning[0].shape[2], launcher.turning[0].shape[2], launcher.groups * launcher.pairs)
    by_split = [new(*x.shape[:2], launcher.splits * width, dtype=torch.float32) for width in widths]
    parts = cdiv(2 * launcher.pairs, own.part)
    through_angles = launcher.floats(spans, heads, parts, own.rows)
    d_biases = launcher.floats(spans, 2, heads, launcher.ranks, launcher.state_size)
    launcher.by_split(sum_turned_gradients, by_split, d_keys, crossing, through_angles, d_biases, BLOCKS=blocks)
    dB, dC, d_angles = map(_summed, by_split, (inputs.B, inputs.C, inputs.angles))

    d_dt, dA, d_trapezoid = (like(factor, segments) for factor in launcher.factors)
    dD = launcher.floats(spans, heads)
    grid(gather_token_gradients, spans * cdiv(heads, _HEAD_BLOCK))(
        *(*strided(*launcher.factors, d_dt, dA, d_trapezoid), sums, through_angles, dD, launcher.spans.entries),
        *(heads, launcher.ranks),
        BLOCKS=blocks,
        PARTS=parts,
        TILE=own.rows,
        BLOCK_H=_HEAD_BLOCK,
    )
    return (
        *(dx.view(inputs.x.shape), d_dt, dA, dB, dC, d_trapezoid, d_angles),
        None if inputs.D is None else dD.sum(0),
        None if dz is None else dz.view(inputs.x.shape),
        *(None if bias is None else d_biases[:, index].sum(0) for index, bias in enumerate(launcher.biases)),
    )


def _summed(shares: Tensor, tokens: Tensor) -> Tensor:
    """From one or more shares of the gradient of `tokens`, side by side."""
    shares = shares.unflatten(2, (shares.shape[2] // tokens.shape[2:].numel(), *tokens.shape[2:]))
    return shares[:, :, 0] if shares.shape[2] == 1 else shares.sum(2)


def step(state: Tensor, inputs: Mamba3Inputs, slots: Tensor | None) -> Tensor:
    (rows, ranks, heads, head_dim), (groups, state_size) = inputs.x.shape, inputs.B.shape[2:]
    tokens = (inputs.x, inputs.z, inputs.B, inputs.C, inputs.dt, inputs.A, inputs.trapezoid, inputs.angles)
    by_row = [None if t is None else with_adjacent_channels(t[None])[0] for t in tokens]
    y, columns = inputs.x.new_empty(inputs.x.shape), power_of_2(state_size)
    grid(mamba3_step, rows * heads)(
        *(*with_strides(state, 3), *(item for tensor in by_row for item in with_strides(tensor, 1))),
        *(*map(contiguous, (inputs.D, inputs.B_bias, inputs.C_bias)), y, contiguous(slots), len(state)),
        H=heads,
        G=groups,
        R=ranks,
        P=head_dim,
        N=state_size,
        F=inputs.angles.shape[1],
        BLOCK_P=min(power_of_2(head_dim), _STEP_ELEMENTS // columns),
        BLOCK_N=columns,
    )
    return y
