"""Launches Mamba-3's scan. The torch backend explains how it becomes Mamba-2's."""

import math
from typing import Any

import torch
from torch import Tensor

from ssm_megatron.capture import table_cache
from ssm_megatron.ops.backends.interface import Gradients, Relay
from ssm_megatron.ops.backends.triton.platform import grid
from ssm_megatron.ops.backends.triton.tables import contiguous, like, strided, with_adjacent_channels, with_strides
from ssm_megatron.ops.backends.triton.tiles import cdiv, power_of_2, product_type
from ssm_megatron.ops.backends.triton.tuning import choose
from ssm_megatron.ops.mamba3.interface import Mamba3Inputs, Mamba3Options
from ssm_megatron.ops.mamba3.relays import TurningGradients, TurningSummaries
from ssm_megatron.ops.mamba3.triton import tiles
from ssm_megatron.ops.mamba3.triton.step_kernels import mamba3_step
from ssm_megatron.ops.mamba3.triton.table_kernels import (
    SUMS,
    WHOLE_TURN,
    gather_token_gradients,
    tabulate_rotations,
    tabulate_spans,
)
from ssm_megatron.ops.mamba3.triton.turn_kernels import sum_turned_gradients
from ssm_megatron.ops.mamba3.triton.walk_kernels import span_gradients, walk_ranks, walk_states
from ssm_megatron.ops.ssd.triton.launcher import HEAD_BLOCK, Launcher, product_dtype
from ssm_megatron.parallel.segments import Segments, device_table

_STEP_ELEMENTS = 4096  # of the state, in a decode step's tile
_ROTATION_PAIRS = 512  # of one token, over the heads that a program tabulates
_UNUSED = (None,) * 5  # by a summary: the spans' states, and what reaches each chunk


class _Launcher(Launcher):
    turns: Tensor

    def __init__(self, inputs: Mamba3Inputs, options: Mamba3Options, segments: Segments, kept: Any = None) -> None:
        self.ranks, self.pairs = inputs.x.shape[2], inputs.angles.shape[2]
        self.tiles = own = tiles.mamba3_tiles(inputs.B.shape[4], self.pairs, product_dtype(inputs))
        super().__init__(inputs, options, segments, own.rows // self.ranks, own.head)
        self.A, self.angles = _unit_rates(self.heads, self.x.device), with_adjacent_channels(inputs.angles)
        self.factors = [self.dt, with_adjacent_channels(inputs.A), with_adjacent_channels(inputs.trapezoid)]
        self.D, self.biases = contiguous(inputs.D), (contiguous(inputs.B_bias), contiguous(inputs.C_bias))
        self.choice = choose(tiles.Mamba3Trial, tiles.mamba3_candidates(own), inputs._asdict())
        self.sizes = {"H": self.heads, "R": self.ranks, "ROWS": own.table_rows, "TILE": own.rows, "BLOCK_F": own.pairs}
        self.decays, self.turns = self._tabulate() if kept is None else kept
        self.rotations = self._rotations()

    def _tabulate(self) -> tuple[Tensor, Tensor]:
        table = self.floats(self.spans.chunks, self.heads, self.tiles.table_rows + 2, self.tiles.rows)
        turns = self.x.new_empty(self.heads, self.pairs, self.spans.chunks + 1, dtype=torch.int64)
        arguments = (*strided(*self.factors, self.angles), turns, turns.shape[2], table)
        self.by_span(tabulate_spans, HEAD_BLOCK, *arguments, **self.sizes, F=self.pairs)
        return table, turns.cumsum_(2)

    def _rotations(self) -> Tensor:
        tokens, pairs = self.tiles.rows // self.ranks, self.tiles.pairs
        dtype = torch.float32 if self.tiles.dtype == torch.float32 else torch.float16
        rotations = self.x.new_empty(self.spans.chunks, self.heads, tokens, pairs, 2, dtype=dtype)
        arguments = (*strided(self.dt, self.angles), self.turns, self.turns.shape[2], rotations)
        sizes = {"H": self.heads, "F": self.pairs, "TOKENS": tokens, "BLOCK_F": pairs}
        self.by_span(tabulate_rotations, _ROTATION_PAIRS // pairs, *arguments, **sizes)
        return rotations

    def segment_angles(self) -> Tensor:
        """[S,H,F]."""
        turns = self.turns.index_select(2, self.spans.first).diff().permute(2, 0, 1)
        return (turns & (WHOLE_TURN.value - 1)).float() * (math.tau / WHOLE_TURN.value)

    def by_span(self, kernel: Any, heads: int, *arguments: Any, **constants: Any) -> None:
        launch = grid(kernel, self.spans.chunks * cdiv(self.heads, heads))
        launch(*arguments, self.spans.entries, BLOCK_H=heads, **constants)

    def with_keys(self, kernel: Any, programs: int, entries: Tensor, *arguments: Any, **constants: Any) -> None:
        grid(kernel, programs)(
            *(*arguments, *self.biases, self.rotations, self.decays, entries),
            **(self.sizes | self.choice[kernel.__name__] | constants),
            G=self.groups,
            N=self.state_size,
            BLOCK_N=self.tiles.state,
            num_stages=1,
        )

    def by_chunk(self, kernel: Any, tokens: Gradients, *arguments: Any, **constants: Any) -> None:
        chunks = self.spans if kernel is span_gradients else self.chunks
        programs = chunks.chunks * self.heads * self.blocks
        constants |= {**product_type(self.tiles.dtype), "P": self.head_dim, "BLOCK_P": self.tiles.head}
        self.with_keys(kernel, programs, chunks.entries, *strided(*tokens), *arguments, self.A, **constants)

    def span_states(self, tokens: Gradients, reaching: tuple[Any, ...], reverse: bool) -> Tensor:
        count = self.spans.chunks + reverse * len(self.segments)
        states = self.x.new_empty(count, self.heads, self.head_dim, self.state_size, dtype=self.tiles.dtype)
        self.by_chunk(walk_states, tokens, None, None, 0, states, *reaching, REVERSE=reverse)
        return states


@table_cache(8)
def _unit_rates(heads: int, device: torch.device) -> Tensor:
    """Mamba-2's kernels multiply a sum of steps by a head's rate, and here those sums are log decays already."""
    return device_table([1] * heads, device, torch.float32)


def forward(inputs: Mamba3Inputs, options: Mamba3Options, segments: Segments, relay: Relay) -> tuple[Tensor, Gradients]:
    launcher = _Launcher(inputs, options, segments)
    x, B, relay = launcher.x, launcher.B, TurningSummaries(relay, launcher.segment_angles)
    states, gaps = launcher.summarize(relay, walk_states, (x, None, B), *_UNUSED, reverse=False)
    y, entering = like(x, segments), relay.receive()
    tokens = (x, launcher.z, B, launcher.C, y)
    launcher.by_chunk(walk_ranks, tokens, launcher.D, *launcher.reaching(states, gaps, entering))
    return y.view(inputs.x.shape), (launcher.decays, launcher.turns, states, gaps, entering)


def backward(
    inputs: Mamba3Inputs, options: Mamba3Options, segments: Segments, relay: Relay, kept: Gradients, dy: Tensor
) -> Gradients:
    launcher = _Launcher(inputs, options, segments, kept[:2])
    x, z, B, C, dy = launcher.x, launcher.z, launcher.B, launcher.C, with_adjacent_channels(dy)
    own, spans, heads, blocks = launcher.tiles, launcher.spans.chunks, launcher.heads, launcher.blocks
    relay = TurningGradients(relay, launcher.segment_angles)
    d_chunks = launcher.summarize(relay, walk_states, (dy, z, C), *_UNUSED, reverse=True)
    states = launcher.span_states((x, None, B), launcher.reaching(*kept[2:]), False)  # the exchange runs beside it
    d_states = launcher.span_states((dy, z, C), launcher.reaching(*d_chunks, relay.receive()), True)

    dx, dz = launcher.gradient("x"), None if z is None else launcher.gradient("z")
    d_keys = x.new_empty(spans, heads, blocks, 2, own.rows, own.state, dtype=own.dtype)
    sums = launcher.floats(spans, heads, blocks, SUMS.value, own.rows)
    crossing = launcher.floats(spans, heads, blocks, own.pairs)
    launcher.by_chunk(span_gradients, (x, z, B, C, dy, dx, dz), launcher.D, states, d_states, d_keys, sums, crossing)
    del d_chunks, states, d_states

    # Each span has a row of shares: those of both biases' gradients, and then of D's.
    bias_shape = (2, heads, launcher.ranks, launcher.state_size)
    shares = launcher.floats(spans, math.prod(bias_shape) + heads)
    programs, parts = spans * launcher.groups * (own.state // own.part), cdiv(2 * launcher.pairs, own.part)
    splits = tiles.mamba3_splits(programs, heads // launcher.groups)
    new = x.new_zeros if segments.has_gaps else x.new_empty
    dBC = new(*x.shape[:2], splits, 2, *inputs.B.shape[2:], dtype=own.dtype)
    d_angles = new(*x.shape[:2], launcher.groups * splits, launcher.pairs, dtype=torch.float32)
    through_angles = launcher.floats(spans, heads, parts, own.rows)
    launcher.with_keys(
        *(sum_turned_gradients, programs * splits, launcher.spans.entries),
        *(*strided(B, C, launcher.angles, dBC, d_angles), d_keys, crossing, through_angles),
        *(shares, shares.shape[1], splits),
        F=launcher.pairs,
        PART=own.part,
        BLOCKS=blocks,
    )

    d_dt, dA, d_trapezoid = (like(factor, segments) for factor in launcher.factors)
    launcher.by_span(
        gather_token_gradients,
        HEAD_BLOCK,
        *strided(*launcher.factors, d_dt, dA, d_trapezoid),
        *(sums, through_angles, shares[:, -heads:], shares.shape[1]),
        H=heads,
        R=launcher.ranks,
        BLOCKS=blocks,
        PARTS=parts,
        TILE=own.rows,
    )
    totals = shares.sum(0)
    d_biases = zip(launcher.biases, totals[:-heads].view(bias_shape), strict=True)
    return (
        *(dx.view(inputs.x.shape), d_dt, dA, *_over_splits(dBC).unbind(2), d_trapezoid, _over_splits(d_angles)),
        None if inputs.D is None else totals[-heads:],
        None if dz is None else dz.view(inputs.x.shape),
        *(None if bias is None else gradient for bias, gradient in d_biases),
    )


def _over_splits(shares: Tensor) -> Tensor:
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
