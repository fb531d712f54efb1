"""Launches the delta rule. `shared_kernels` has the mathematics."""

from typing import Any

import torch
from torch import Tensor

from ssm_megatron.ops.backends.interface import Gradients, Relay
from ssm_megatron.ops.backends.triton.platform import ASCEND, grid, has_tensor_memory, shared_kib
from ssm_megatron.ops.backends.triton.tables import (
    chunk_table,
    contiguous,
    gradient_of,
    like,
    strided,
    with_adjacent_channels,
    with_strides,
)
from ssm_megatron.ops.backends.triton.tiles import cdiv
from ssm_megatron.ops.backends.triton.tuning import choose
from ssm_megatron.ops.delta.interface import DeltaInputs, DeltaOptions
from ssm_megatron.ops.delta.triton import tiles
from ssm_megatron.ops.delta.triton.channel_kernels import delta_channel_gradients, delta_join_shares
from ssm_megatron.ops.delta.triton.gradient_kernels import PATHS, delta_gradients
from ssm_megatron.ops.delta.triton.shared_kernels import FACTORS
from ssm_megatron.ops.delta.triton.step_kernels import delta_step
from ssm_megatron.ops.delta.triton.tile_kernels import delta_decay_channels, delta_prepare
from ssm_megatron.ops.delta.triton.walk_kernels import delta_link, delta_walk, delta_walk_back
from ssm_megatron.parallel.segments import Segments


class _Launcher:
    """The buffers and arguments that the kernels have in common. Backward brings the `tables` that forward made."""

    def __init__(self, inputs: DeltaInputs, options: DeltaOptions, segments: Segments, tables: Gradients = ()) -> None:
        self.segments, self.options = segments, options
        (self.heads, self.value_size), (self.groups, self.key_size) = inputs.v.shape[2:], inputs.k.shape[2:]
        self.v, self.q, self.k, self.beta = map(with_adjacent_channels, (inputs.v, inputs.q, inputs.k, inputs.beta))
        self.log_decay = None if inputs.log_decay is None else with_adjacent_channels(inputs.log_decay)
        self.by_channel = inputs.log_decay is not None and inputs.log_decay.dim() == 4

        dtype = tiles.product_dtype(inputs)
        self.tiles = own = tiles.delta_tiles(self.key_size, dtype, has_tensor_memory(self.v.device))
        named = {"x" if name == "v" else name: tensor for name, tensor in inputs._asdict().items()}
        candidates = tiles.delta_candidates(own, self.by_channel, shared_kib(self.v.device))
        self.choice = choose(tiles.DeltaTrial, candidates, named, normalize_qk=options.normalize_qk)
        self.blocks = cdiv(self.value_size, own.values)
        size = options.chunk_size or tiles.delta_chunk_size(segments, self.heads * self.blocks)
        self.table = chunk_table(segments, cdiv(size, own.tokens) * own.tokens, own.tokens, self.v.device)
        self.tile_table = chunk_table(segments, own.tokens, own.tokens, self.v.device)
        self.is_cut, self.slots = self.table.chunks > len(segments), self.tile_table.chunks * self.heads
        sizes = {"K": self.key_size, "V": self.value_size, "WIDTH": self.blocks * own.values}
        self.constants = {**sizes, **own.constants(), "NORMALIZE": options.normalize_qk}
        self.factors, self.squares = tables or self.prepared()
        self.decayed = self.decayed_copies() if self.by_channel else (None, None)

    def floats(self, *shape: int) -> Tensor:
        return self.v.new_empty(shape, dtype=torch.float32)

    def operands(self, *shape: int) -> Tensor:
        return self.v.new_empty(shape, dtype=self.tiles.dtype)

    def states(self, count: int, columns: int) -> Tensor:
        return self.floats(count, self.heads, self.key_size, columns)

    def by_column(self, size: int) -> Tensor:
        """For each tile, `size` values in each of the state's columns."""
        return self.operands(self.slots, self.blocks * self.tiles.values, size)

    def remainders(self, dtype: torch.dtype) -> Tensor | None:
        """For what storing them as `dtype` takes from the errors, or from dv."""
        return None if dtype == torch.float32 else self.by_column(self.tiles.tokens)

    def gradient(self, name: str) -> Tensor:
        return gradient_of(getattr(self, name), self.segments, self.options.gradient_out.get(name))

    def given(self, states: Tensor | None) -> tuple[Any, int]:
        """Without `states` the kernels get a pointer that they do not follow."""
        return (self.factors, 0) if states is None else (states.contiguous(), 1)

    def launch(self, kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
        shared = {name: value for name, value in self.constants.items() if name in kernel.arg_names}
        chosen = self.choice.get(kernel.__name__, {})
        grid(kernel, programs)(*arguments, **{**shared, "num_stages": 1, **constants, **chosen})

    def by_tile(self, kernel: Any, programs: int, tokens: Gradients, *arguments: Any, **constants: Any) -> None:
        """`programs` for each tile."""
        table = self.tile_table
        arguments = (
            *strided(self.q, self.k, *tokens),
            *arguments,
            table.entries,
            self.heads,
            self.heads // self.groups,
        )
        self.launch(kernel, table.chunks * programs, *arguments, **constants)

    def by_chunk(self, kernel: Any, blocks: int, tokens: Gradients, *arguments: Any, **constants: Any) -> None:
        self.launch(
            *(kernel, self.table.chunks * self.heads * blocks),
            *(*strided(self.q, self.k, *tokens), *arguments, self.factors, self.squares, *self.decayed),
            *(self.table.entries, self.heads, self.heads // self.groups),
            BLOCK_V=self.tiles.values,
            **constants,
        )

    def prepared(self) -> Gradients:
        side, parts = self.tiles.tokens, 2 if self.tiles.dtype == torch.float32 else 4
        tables = self.floats(self.slots, FACTORS.value, side), self.operands(self.slots, parts, side, side)
        decays = (None, self.log_decay) if self.by_channel else (self.log_decay, None)
        self.by_tile(delta_prepare, self.heads, (self.beta, *decays), *tables, self.options.scale)
        return tables

    def decayed_copies(self) -> Gradients:
        """They are quickly made and large, so backward makes them again."""
        own, parts = self.tiles, 3 if self.tiles.dtype == torch.float32 else 5
        copies = self.operands(self.slots, parts, own.tokens, own.keys), self.floats(self.slots, own.keys)
        self.by_tile(delta_decay_channels, self.heads * own.keys // own.block, (self.log_decay,), *copies)
        return copies

    def walk(
        self,
        entering: Tensor | None,
        y: Tensor | None = None,
        by_tile: Gradients = (None, None, None),
        leaving: Tensor | None = None,
        whole: bool = True,
    ) -> None:
        columns = self.value_size if leaving is None else leaving.shape[-1]
        blocks = cdiv(columns, self.tiles.values)
        paired = y is not None and tiles.walks_in_pairs(self.table.chunks * self.heads * blocks)
        arguments = (*by_tile, *self.given(entering), leaving, int(whole), int(paired))
        self.by_chunk(delta_walk, blocks * (1 + paired), (self.v, y), *arguments, COLUMNS=columns)

    def walk_back(
        self,
        dy: Tensor,
        d_leaving: Tensor | None,
        dv: Tensor | None = None,
        d_by_tile: Gradients = (None, None),
        d_entering: Tensor | None = None,
        whole: bool = True,
        beside: Gradients = (),
    ) -> None:
        """`beside` is `by_tile` and `entering`, for a `walk` in the same launch."""
        *by_tile, entering = beside or (None, None, None, None)
        arguments = (*by_tile, *self.given(entering), *d_by_tile, *self.given(d_leaving), d_entering, int(whole))
        self.by_chunk(delta_walk_back, self.blocks * (2 if beside else 1), (self.v, dy, dv), *arguments)

    def link(self, added: Tensor, summaries: Any, incoming: Tensor | None, outgoing: Tensor | None = None) -> Tensor:
        """What reaches each chunk. `added` is the `summaries` themselves, unless it is the gradient that travels."""
        columns = self.value_size if outgoing is None else outgoing.shape[-1]
        reaching = self.states(self.table.chunks, columns)
        self.launch(
            *(delta_link, len(self.segments) * self.heads * cdiv(columns, self.tiles.block)),
            *(added, summaries, *self.given(incoming), reaching, outgoing, self.table.first, self.heads),
            REVERSE=added is not summaries,
            COLUMNS=columns,
        )
        return reaching

    def of_segments(self, added: Tensor, summaries: Tensor | None) -> Tensor:
        """The segments' summaries, from their chunks'."""
        if not self.is_cut:
            return added
        outgoing = self.states(len(self.segments), added.shape[-1])
        self.link(added, summaries, None, outgoing)
        return outgoing


def _travels(relay: Relay) -> bool:
    """Whether other ranks need our summaries. On one rank, the walk itself ends with the state that is wanted."""
    return relay.wants_summary and not relay.is_local


def forward(inputs: DeltaInputs, options: DeltaOptions, segments: Segments, relay: Relay) -> tuple[Tensor, Gradients]:
    launcher = _Launcher(inputs, options, segments)
    chunks, sizes = launcher.table.chunks, [launcher.value_size, launcher.key_size]
    summaries = None
    if launcher.is_cut or _travels(relay):
        summaries = launcher.states(chunks, sum(sizes))
        launcher.walk(None, leaving=summaries, whole=_travels(relay))
        if _travels(relay):
            relay.send(*launcher.of_segments(summaries, summaries).split(sizes, -1))
    entering = relay.receive()
    if summaries is not None and launcher.is_cut:
        entering = launcher.link(summaries, summaries, entering)

    y = like(launcher.v, segments)
    leaving = launcher.states(chunks, launcher.value_size) if relay.wants_summary and relay.is_local else None
    launcher.walk(entering, y, leaving=leaving)
    if leaving is not None:
        relay.result = leaving.index_select(0, launcher.table.first[1:] - 1) if launcher.is_cut else leaving
    kept = (launcher.factors, launcher.squares, entering, summaries if launcher.is_cut else None)
    return y.view(inputs.v.shape), kept


def backward(
    inputs: DeltaInputs, options: DeltaOptions, segments: Segments, relay: Relay, kept: Gradients, dy: Tensor
) -> Gradients:
    launcher, (entering, summaries) = _Launcher(inputs, options, segments, kept[:2]), kept[2:]
    dy, own, chunks, added = with_adjacent_channels(dy), launcher.tiles, launcher.table.chunks, None
    if launcher.is_cut or _travels(relay):
        added = launcher.states(chunks, launcher.value_size)
        launcher.walk_back(dy, None, d_entering=added, whole=_travels(relay))
        if _travels(relay):
            relay.send(launcher.of_segments(added, summaries))

    # Walking forward again needs no gradient, so it runs beside the exchange, or else beside the walk back.
    by_tile = launcher.by_column(own.keys), launcher.by_column(own.tokens), launcher.remainders(own.dtype)
    beside = () if _travels(relay) or ASCEND else (*by_tile, entering)
    if not beside:
        launcher.walk(entering, by_tile=by_tile)
    d_leaving = relay.receive()
    if added is not None and launcher.is_cut:
        d_leaving = launcher.link(added, summaries, d_leaving)
    dv, d_by_tile = launcher.gradient("v"), (launcher.by_column(own.keys), launcher.remainders(inputs.v.dtype))
    d_entering = launcher.states(chunks, launcher.value_size) if relay.wants_summary and relay.is_local else None
    launcher.walk_back(dy, d_leaving, dv, d_by_tile, d_entering, beside=beside)
    if d_entering is not None:
        relay.result = d_entering.index_select(0, launcher.table.first[:-1]) if launcher.is_cut else d_entering

    dq, dk, d_beta = launcher.gradient("q"), launcher.gradient("k"), launcher.gradient("beta")
    d_decay = None if launcher.log_decay is None else launcher.gradient("log_decay")
    walked, groups = (*by_tile, *d_by_tile), launcher.groups
    if launcher.by_channel:
        launcher.decayed = (None, None)
        tokens: Gradients = (launcher.log_decay, dy, dv, d_beta, d_decay)
        shares = launcher.floats(launcher.slots, 2, own.tokens, own.keys)
        launcher.by_tile(delta_channel_gradients, launcher.heads, tokens, *walked, shares, launcher.factors)
        launcher.by_tile(delta_join_shares, groups, (dq, dk), shares, num_warps=8)
    else:
        d_scores = launcher.operands(launcher.tile_table.chunks, groups, 2, own.tokens, own.tokens)
        within = d_scores, launcher.floats(launcher.slots, PATHS.value, own.tokens), launcher.factors
        tokens = (dy, dv, dq, dk, d_beta, d_decay)
        launcher.by_tile(delta_gradients, groups, tokens, *walked, *within, launcher.blocks * own.values)
    found = zip((dv, dq, dk, d_beta, d_decay), inputs, strict=True)
    return tuple(None if gradient is None or of is None else gradient.view(of.shape) for gradient, of in found)


def step(state: Tensor, inputs: DeltaInputs, options: DeltaOptions, slots: Tensor | None) -> Tensor:
    (rows, heads, value_size), (groups, key_size) = inputs.v.shape, inputs.k.shape[1:]
    y, constants = inputs.v.new_empty(inputs.v.shape), tiles.step_tiles(key_size, value_size)
    tensors = zip((state, *inputs), (4, 3, 3, 3, 2, 3), strict=True)
    grid(delta_step, rows * heads * cdiv(value_size, constants["BLOCK_V"]))(
        *(item for pair in tensors for item in with_strides(*pair)),
        *(y, options.scale, contiguous(slots), len(state), heads, heads // groups),
        K=key_size,
        V=value_size,
        NORMALIZE=options.normalize_qk,
        BY_CHANNEL=inputs.log_decay is not None and inputs.log_decay.dim() == 3,
        **constants,
    )
    return y
