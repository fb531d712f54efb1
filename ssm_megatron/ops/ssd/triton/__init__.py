"""Launches Mamba-2's scan."""

import math
from typing import Any

import torch
from torch import Tensor

from ssm_megatron.ops.backends.interface import Gradients, Relay, ScanInputs, ScanOptions
from ssm_megatron.ops.backends.triton.platform import grid
from ssm_megatron.ops.backends.triton.tables import contiguous, like, strided, with_adjacent_channels, with_strides
from ssm_megatron.ops.backends.triton.tiles import cdiv, is_interpreted, state_tiles
from ssm_megatron.ops.backends.triton.tuning import choose
from ssm_megatron.ops.ssd.triton import tiles
from ssm_megatron.ops.ssd.triton.decay_kernels import tabulate_decays
from ssm_megatron.ops.ssd.triton.gradient_kernels import (
    gather_step_gradients,
    sum_key_gradients,
    sum_score_gradients,
)
from ssm_megatron.ops.ssd.triton.launcher import HEAD_BLOCK, Launcher, product_dtype
from ssm_megatron.ops.ssd.triton.step_kernels import scan_step
from ssm_megatron.ops.ssd.triton.summary_kernels import replay_states, summarize_chunks
from ssm_megatron.ops.ssd.triton.walk_kernels import walk_outputs
from ssm_megatron.parallel.segments import Segments


class _Launcher(Launcher):
    def __init__(self, inputs: ScanInputs, options: ScanOptions, segments: Segments, decays: Tensor | None) -> None:
        self.tiles = own = tiles.ssd_tiles(inputs.B.shape[3], product_dtype(inputs))
        super().__init__(inputs, options, segments, own.span, own.head)
        self.A, D = inputs.A.contiguous(), inputs.D
        self.skip = (None, 0, 0) if D is None else (D, D.stride(0), D.stride(1) if D.dim() == 2 else 0)
        self.steps = (contiguous(inputs.dt_bias), *(options.dt_limit or (-math.inf, math.inf)))
        self.softplus, self.sizes = options.dt_softplus, {"P": self.head_dim, "N": self.state_size}

        self.choice = choose(tiles.SsdTrial, tiles.ssd_candidates(own), inputs._asdict(), dt_softplus=self.softplus)
        self.parts = cdiv(self.state_size, own.key)
        self.splits = tiles.ssd_splits(self.spans.chunks * self.groups, self.heads // self.groups * self.blocks)
        self.decays = self.floats(self.spans.chunks, self.heads, own.rows, own.span) if decays is None else decays

    def by_chunk(self, kernel: Any, tokens: Gradients, *arguments: Any, **constants: Any) -> None:
        grid(kernel, self.chunks.chunks * self.heads * self.blocks)(
            *(*strided(*tokens), *arguments),
            *(self.A, self.decays, self.chunks.entries, self.heads, self.heads // self.groups),
            **constants,
            **self.sizes,
            **self.tiles.walking(self.choice[kernel.__name__]),
        )

    def by_split(self, kernel: Any, parts: int, tokens: Gradients, *arguments: Any, **constants: Any) -> None:
        grid(kernel, self.spans.chunks * self.groups * self.splits * parts)(
            *(*strided(*tokens), *arguments, self.decays, self.spans.entries, self.splits, self.heads, self.groups),
            **constants,
            **self.sizes,
            **self.tiles.summing(self.choice[kernel.__name__]),
        )

    def by_span(self, kernel: Any, *arguments: Any, **constants: Any) -> None:
        grid(kernel, self.spans.chunks * cdiv(self.heads, HEAD_BLOCK))(
            *(*arguments, *self.steps, self.A, self.decays, self.spans.entries, self.heads, self.softplus),
            ROWS=self.tiles.rows,
            SPAN=self.tiles.span,
            BLOCK_H=HEAD_BLOCK,
            **constants,
        )

    def walk(self, y: Tensor, reaching: tuple[Any, ...], dy: Tensor | None, ungated: Tensor | None) -> None:
        tokens = (self.x, self.B, self.C, y, self.z, dy, ungated)
        self.by_chunk(walk_outputs, tokens, *self.skip, None, *reaching, REVERSE=False)

    def key_gradient(
        self, values: Tensor, keys: Tensor, others: Tensor, span_states: Tensor, d_scores: Tensor, readers: bool
    ) -> tuple[Tensor, Tensor]:
        """That of `keys`, and the sums of the paths that leave each span, or for `readers` enter it."""
        gradient = by_split = self.gradient("C" if readers else "B")
        if self.splits > 1:
            new = keys.new_zeros if self.segments.has_gaps else keys.new_empty
            by_split = new(*keys.shape[:2], self.groups * self.splits * self.state_size)
        paths = self.floats(self.spans.chunks, self.heads * self.blocks, self.parts, self.tiles.span)
        tokens = (values, keys, others, by_split)
        self.by_split(sum_key_gradients, self.parts, tokens, span_states, d_scores, paths, READERS=readers)
        gradient = gradient.unflatten(2, (self.groups, self.state_size))
        if self.splits > 1:
            torch.sum(by_split.unflatten(2, (self.groups, self.splits, self.state_size)), 3, out=gradient)
        return gradient, paths


def forward(inputs: ScanInputs, options: ScanOptions, segments: Segments, relay: Relay) -> tuple[Tensor, Gradients]:
    launcher = _Launcher(inputs, options, segments, None)
    launcher.by_span(tabulate_decays, *strided(launcher.dt), TILE=launcher.tiles.tokens)
    states, gaps = launcher.summarize(relay, summarize_chunks, (launcher.x, launcher.B), reverse=False)
    y, entering = like(launcher.x, segments), relay.receive()
    launcher.walk(y, launcher.reaching(states, gaps, entering), None, None)
    return y.view(inputs.x.shape), (launcher.decays, states, gaps, entering)


def backward(
    inputs: ScanInputs, options: ScanOptions, segments: Segments, relay: Relay, kept: Gradients, dy: Tensor
) -> Gradients:
    launcher = _Launcher(inputs, options, segments, kept[0])
    x, B, C, dy = launcher.x, launcher.B, launcher.C, with_adjacent_channels(dy)
    spans, span, (heads, head_dim) = launcher.spans.chunks, launcher.tiles.span, inputs.x.shape[2:]
    reaching, dz = launcher.reaching(*kept[1:]), None
    if launcher.z is not None:
        dz, gated, dy = launcher.gradient("z"), dy, like(dy, segments)
        launcher.walk(dz, reaching, gated, dy)
    d_chunks = launcher.summarize(relay, summarize_chunks, (dy, C), reverse=True)

    # These need no state, so the exchange runs beside them.
    d_scores = x.new_empty(spans * launcher.groups * launcher.splits, span, span, dtype=launcher.tiles.dtype)
    within = launcher.floats(spans, heads * launcher.blocks, 3, span)
    per_channel = inputs.D is not None and inputs.D.dim() == 2
    dD = None if inputs.D is None else launcher.floats(spans * 2, heads, head_dim if per_channel else launcher.blocks)
    launcher.by_split(sum_score_gradients, 3, (x, dy, B, C), d_scores, within, dD, PER_CHANNEL=per_channel)
    if dD is not None:
        dD = dD.sum(0 if per_channel else (0, 2))

    # One buffer holds the states' gradients, and then the states.
    span_states = x.new_empty(spans, heads, head_dim, launcher.state_size, dtype=launcher.tiles.dtype)
    dx = launcher.gradient("x")
    d_reaching = launcher.reaching(*d_chunks, relay.receive())
    tokens = (dy, C, B, dx, None, None, None)
    launcher.by_chunk(walk_outputs, tokens, *launcher.skip, span_states, *d_reaching, REVERSE=True)
    del d_chunks, d_reaching
    dB, starting = launcher.key_gradient(x, B, C, span_states, d_scores, readers=False)
    passing = launcher.floats(spans, heads, launcher.blocks)
    launcher.by_chunk(replay_states, (x, B), span_states, passing, *reaching)
    dC, ending = launcher.key_gradient(dy, C, B, span_states, d_scores, readers=True)

    d_dt, parameter_sums = launcher.gradient("dt"), launcher.floats(spans, 2, heads)
    arguments = (*strided(launcher.dt, d_dt), within, starting, ending, passing, parameter_sums)
    launcher.by_span(gather_step_gradients, *arguments, BLOCKS=launcher.blocks, PARTS=launcher.parts)
    dA, d_dt_bias = parameter_sums.sum(0)
    return (
        *(dx.view(inputs.x.shape), d_dt, dA, dB, dC),
        dD,
        None if dz is None else dz.view(inputs.x.shape),
        None if inputs.dt_bias is None else d_dt_bias,
    )


def step(state: Tensor, inputs: ScanInputs, options: ScanOptions, slots: Tensor | None) -> Tensor:
    (rows, heads, head_dim), y = inputs.x.shape, inputs.x.new_empty(inputs.x.shape)
    constants, A = state_tiles(state.shape[3], head_dim, 1, is_interpreted(state)), inputs.A
    tensors = [(state, 4), *((t, 3) for t in (inputs.x, inputs.z, inputs.dt, inputs.B, inputs.C, A))]
    grid(scan_step, rows * heads * cdiv(head_dim, constants["BLOCK_C"]))(
        *(item for pair in (*tensors, (inputs.D, 2), (inputs.dt_bias, 2)) for item in with_strides(*pair)),
        *(y, *map(float, options.dt_limit or (-math.inf, math.inf))),
        *(contiguous(slots), len(state), heads, heads // inputs.B.shape[1]),
        P=head_dim,
        N=state.shape[3],
        SOFTPLUS=options.dt_softplus,
        ONE_RATE=not any(A.stride()[1:]),
        **constants,
    )
    return y
