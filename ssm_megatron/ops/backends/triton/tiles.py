"""Tile sizes, which follow from shapes and types, and the tables of candidates that `tuning` chooses from."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl

from ssm_megatron.ops.backends.choices import Candidate
from ssm_megatron.ops.backends.triton.platform import ASCEND, INTERPRETED, product_precision
from ssm_megatron.ops.backends.triton.tuning import Table
from ssm_megatron.parallel.segments import Segments

MAX_STATE_SIZE = 256
LONGEST_CHUNK = 2**15  # of `ssd`, whose offsets within a chunk are 32-bit
# A program holds the whole state of at least 16 channels, and Ascend has 96 KB for all its tiles.
ASCEND_STATE_SIZES = {"ssd": 128, "modal_conv": 64, "scan_update": 128, "modal_update": 64}
# Up to this width the backward kernel recomputes the activation at each of its W shifts, and so makes one pass.
FUSED_CONV_TAPS = 4

_DOT_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_ASCEND_NORM_TILE = 1024  # values; of at least two tokens, since triton-ascend cannot analyse a mask of one
_ENOUGH_PROGRAMS = 512  # about four for each multiprocessor of an H100
_RESIDENT_WALKS = 264  # the programs of `ssd` that it holds at once
_SHORTEST_CHUNK = 256  # below this, chunks' states outweigh their tokens
_CHUNK_COST, _SUMMARY_COST = 192, 0.35  # in tokens walked: of starting a chunk, and of one token's summary


def product_type(dtype: torch.dtype) -> dict[str, Any]:
    return {"DTYPE": _DOT_TYPES[dtype], "PRECISION": product_precision(dtype)}


def _ascend_block(size: int) -> int:
    """Ascend pads a tile's rows to 32 bytes, which 16 values of any type fill."""
    return max(16, power_of_2(size))


def power_of_2(size: int) -> int:
    """`triton.next_power_of_2`, which takes microseconds."""
    return 1 << (size - 1).bit_length()


def cdiv(count: int, size: int) -> int:
    """`triton.cdiv`, which takes microseconds."""
    return -(-count // size)


# Each kernel's candidates: warps, and the pipeline stages of its loop. All but one of those hold loads in flight.
_SSD_LAUNCHES = {
    "summarize_chunks": [(4, 3), (4, 2), (4, 4)],
    "walk_outputs": [(4, 2), (4, 3), (4, 1)],
    "replay_states": [(4, 2), (4, 1), (8, 2)],
    "sum_score_gradients": [(4, 2), (4, 3), (4, 1)],
    "sum_key_gradients": [(8, 3), (8, 2), (8, 4)],
}


class SsdTiles(NamedTuple):
    span: int  # tokens between the states that backward stores
    tokens: int
    head: int
    state: int
    key: int  # the part of the state that a program sums dB or dC for
    dtype: torch.dtype

    @property
    def rows(self) -> int:
        """Of the table of decays."""
        return 5 if self.dtype == torch.float32 else 4

    def walking(self, candidate: dict[str, int]) -> dict[str, Any]:
        return self._constants() | {"TILE": self.tokens, "BLOCK_N": self.state} | candidate

    def summing(self, candidate: dict[str, int]) -> dict[str, Any]:
        return self._constants() | {"BLOCK_N": self.key} | candidate

    def _constants(self) -> dict[str, Any]:
        sizes = {"ROWS": self.rows, "SPAN": self.span, "BLOCK_P": self.head}
        return {**sizes, **product_type(self.dtype), "num_stages": 1}


@functools.cache
def ssd_candidates(tiles: SsdTiles) -> Table:
    table = {}
    for kernel, launches in _SSD_LAUNCHES.items():
        if tiles.dtype == torch.float32 or tiles.state > 128 or torch.version.hip:  # stages would not fit
            warps = 4 if tiles.dtype == torch.float32 else launches[0][0]
            launches = [(warps, 1), (4 if warps == 8 else 8, 1)]
        table[kernel] = [{"num_warps": warps, "STAGES": stages} for warps, stages in launches]
    return table


def ssd_tiles(state_size: int, dtype: torch.dtype) -> SsdTiles:
    """A program keeps a [head block, whole state] tile in registers; a wider head takes several programs."""
    if ASCEND:
        state = _ascend_block(state_size)
        tokens, head = (32, 32) if state <= 32 else (16, 32 if state == 64 else 16)
        return SsdTiles(32, tokens, head, state, min(64, state), dtype)
    state = max(64, power_of_2(state_size))  # a Hopper product has at least 64 rows
    if dtype == torch.float32:
        return SsdTiles(64, 32 if state == 64 else 16, 16 if state > 128 else 32, state, 64, dtype)
    return SsdTiles(128, 32, 32, state, 128, dtype) if state > 128 else SsdTiles(128, 64, 64, state, state, dtype)


def ssd_teams(spans: int, members: int) -> int:
    """The programs that share a group's `members` in each of its spans: as few as still fill a GPU."""
    return max(1, min(members // 2, _RESIDENT_WALKS // 2 // spans))


def every_ssd_tile() -> list[SsdTiles]:
    state_sizes = (16, 32, 64, ASCEND_STATE_SIZES["ssd"]) if ASCEND else (64, 128, MAX_STATE_SIZE)
    return [ssd_tiles(state_size, dtype) for state_size in state_sizes for dtype in _DOT_TYPES]


def chunk_size(segments: Segments, programs_per_chunk: int, shortest: int, longest: int) -> int:
    """The tokens that one program walks: as many as still leave enough programs to fill a GPU."""
    size = longest
    while size > shortest and segments.tokens * programs_per_chunk < _ENOUGH_PROGRAMS * size:
        size //= 2
    return size


@functools.lru_cache(maxsize=64)
def ssd_chunk_size(segments: Segments, programs_per_chunk: int, span: int) -> int:
    """The whole spans that end soonest, by a count of the tokens that each of a GPU's places for a program walks.

    More chunks fill those places better, but all except a segment's last are walked once more for their summary.
    """
    _, starts, ends = segments.columns()
    fewest = max(1, cdiv(segments.longest, LONGEST_CHUNK))
    pieces = np.arange(fewest, max(fewest, min(fewest + _RESIDENT_WALKS, segments.longest // _SHORTEST_CHUNK)) + 1)
    sizes = np.unique(-(-max(1, segments.longest) // (pieces * span))) * span
    long = (ends - starts)[ends - starts > sizes[0]]
    cuts = ((long - 1) // sizes[:, None]).sum(1)
    chunks, share = len(segments) + cuts, programs_per_chunk / _RESIDENT_WALKS
    in_waves = np.ceil(chunks * share) * (sizes + _CHUNK_COST)
    unevenly = (segments.tokens + chunks * _CHUNK_COST) * share + sizes
    return int(sizes[np.argmin(np.minimum(in_waves, unevenly) + _SUMMARY_COST * cuts * sizes * share)])


def is_sliding_conv(taps: int) -> bool:
    """Whether the windows fit in registers."""
    return taps <= 8 and not ASCEND


def _slide(runs: int, unroll: int, channels: int) -> dict[str, int]:
    """A warp to a run. `unroll` must divide 16, the shortest run."""
    return {"RUNS": runs, "UNROLL": unroll, "BLOCK_C": channels, "num_warps": runs, "num_stages": 1}


_SLIDING_CONV = {
    "forward": [_slide(4, 8, 128), _slide(4, 4, 256), _slide(4, 8, 256), _slide(4, 16, 128)],
    "backward": [_slide(4, 4, 128), _slide(4, 8, 128), _slide(4, 8, 64), _slide(4, 2, 256)],
}


def sliding_conv_candidates() -> Table:
    if INTERPRETED:  # it pays for each operation, whatever its size
        return {part: [_slide(16, 2, 256)] for part in _SLIDING_CONV}
    return _SLIDING_CONV


def sliding_conv_run(segments: Segments, blocks: int) -> int:
    """The tokens of one run. Each also loads a window's worth of its neighbours'."""
    return 4 if INTERPRETED else chunk_size(segments, max(1, blocks // 2), 64, 512) // 4


def conv_candidates(taps: int) -> Table:
    if ASCEND:  # the filter's gradient is summed in memory, so that any width fits
        return {"forward": [{"TILE": 16, "BLOCK_C": 64}], "backward": [{"TILE": 16, "BLOCK_C": 64, "BLOCK_W": None}]}
    sizes = [(32, 256)] if INTERPRETED else [(16, 64), (32, 64), (16, 128)]
    forward = [{"TILE": tile, "BLOCK_C": block, "num_warps": 4, "num_stages": 1} for tile, block in sizes]
    return {"forward": forward, "backward": [each | {"BLOCK_W": power_of_2(taps)} for each in forward]}


def norm_piece(width: int) -> int:
    """The channels of a group that one program holds."""
    if not ASCEND:
        return width
    return next(piece for piece in range(min(width, _ASCEND_NORM_TILE // 2), 0, -1) if width % piece == 0)


@functools.cache
def norm_candidates(width: int) -> Table:
    if ASCEND:
        only = {"TILE": _ASCEND_NORM_TILE // _ascend_block(width), "BLOCK_C": _ascend_block(width)}
        return {"forward": [only], "backward": [only]}
    block = power_of_2(width)
    tile, warps = min(64, max(1, 2048 // block)), min(16, max(4, block // 512))
    launches = dict.fromkeys(
        [(tile, warps), (tile, min(16, 2 * warps)), (tile, warps // 2), (max(1, tile // 2), warps)]
    )
    candidates = [{"TILE": tile, "BLOCK_C": block, "num_warps": warps} for tile, warps in launches]
    return {"forward": candidates, "backward": candidates}


def is_wide_conv(taps: int, channels_per_filter: int) -> bool:
    """Whether matrix products pay. Their tiles are at least 16 channels wide."""
    return taps > 16 and channels_per_filter >= 4


@functools.cache
def wide_conv_candidates(channels_per_filter: int, dtype: torch.dtype) -> Table:
    if ASCEND:
        only = {"TILE": 32, "RUNS": 1, "BLOCK_C": min(32, _ascend_block(channels_per_filter)), "STAGES": 1}
        return {"outputs": [only], "products": [only]}
    block = min(64, max(16, power_of_2(channels_per_filter)))
    if dtype == torch.float32:
        tile, launches = 32, [(64, 1)]
    else:  # columns and stages
        tile, launches = 64, [(64, 1), (128, 1)] if torch.version.hip else [(128, 2), (64, 3), (128, 3)]
    candidates = [
        {"TILE": tile, "RUNS": size // block, "BLOCK_C": block, "STAGES": stages} for size, stages in launches
    ]
    return {"outputs": candidates, "products": candidates}


@functools.cache
def _selective_candidates(state_size: int, width: int, interpreted: bool) -> Table:
    def launch(channels: int, stages: int) -> dict[str, int]:
        return {"TILE": 16, "BLOCK_N": 1, "BLOCK_C": channels, "STAGES": stages, "num_warps": channels // 32}

    if ASCEND:
        return dict.fromkeys(("walk", "gradients"), (launch(32, 1),))
    if interpreted:
        blocks = {"TILE": 8, "BLOCK_N": min(16, power_of_2(state_size)), "BLOCK_C": min(256, power_of_2(width))}
        return dict.fromkeys(("walk", "gradients"), (launch(32, 1) | blocks,))
    warp = 64 if torch.version.hip else 32
    return {
        "walk": [launch(warp * warps, stages) | {"num_warps": warps} for warps, stages in ((1, 3), (1, 1), (4, 3))],
        "gradients": [
            launch(warp * warps, stages) | {"num_warps": warps} for warps, stages in ((1, 3), (1, 1), (2, 3))
        ],
    }


def selective_candidates(state_size: int, width: int) -> Table:
    """A thread to a channel, of the `width` in a group."""
    return _selective_candidates(state_size, width, INTERPRETED)


def _state_tiles(state_size: int, channels: int) -> dict[str, int]:
    """For Ascend, a whole state of 1,024 values."""
    state = _ascend_block(state_size)
    return {"BLOCK_C": min(_ascend_block(channels), _ascend_block(1024 // state)), "BLOCK_N": state}


@functools.cache
def _modal_candidates(modes: int, parts: int, channels: int, dtype: torch.dtype, interpreted: bool) -> Table:
    state, names = power_of_2(modes), ("summaries", "outputs", "gradients")

    def by_tokens(tile: int, block: int, warps: int = 1) -> Candidate:
        return {"design": "tokens", "TILE": tile, "BLOCK_C": block, "BLOCK_N": state, "num_warps": warps}

    def by_products(warps: int, stages: int) -> Candidate:
        return {"design": "products", "BLOCK_C": 16, "BLOCK_N": max(16, state), "STAGES": stages, "num_warps": warps}

    if ASCEND:
        return dict.fromkeys(names, (by_tokens(1, 0) | _state_tiles(modes, channels),))
    if interpreted:
        return dict.fromkeys(names, (by_tokens(8, min(256, power_of_2(channels))),))
    warp = 64 if torch.version.hip else 32
    if state * parts > 32:  # threads share a channel
        walks = gradients = [by_tokens(1, max(4, 512 // state))]
    else:
        walks, gradients = (
            [by_tokens(16, 4 * warp, 4), by_tokens(8, warp)],
            [by_tokens(8, 4 * warp, 4), by_tokens(4, warp)],
        )
    if dtype != torch.bfloat16 or state * parts > 32:  # float16 could not hold the states
        return dict(zip(names, (walks, walks, gradients), strict=True))
    products = [by_products(8, 2), by_products(4, 2)] if state * parts <= 16 else [by_products(8, 2)]
    in_order = (lambda own: products + own) if state * parts > 16 else (lambda own: own + products)
    return dict(zip(names, map(in_order, (walks, walks, gradients)), strict=True))


def modal_candidates(modes: int, parts: int, channels: int, dtype: torch.dtype) -> Table:
    return _modal_candidates(modes, parts, channels, dtype, INTERPRETED)


def conv_step_tiles(capacity: int) -> dict[str, int]:
    tile = min(16, power_of_2(max(2, capacity)))
    return {"TILE": 16 if ASCEND else tile, "BLOCK_C": 256 if INTERPRETED and not ASCEND else 64, "num_warps": 1}


def step_tiles(state_size: int, channels: int, parts: int = 1) -> dict[str, int]:
    """No two warps may hold one element of the state, or one could read the other's result."""
    if ASCEND:
        return _state_tiles(state_size, channels)
    state = power_of_2(state_size)
    block = min(power_of_2(channels), max(1, (8192 if INTERPRETED else 1024 // parts) // state))
    return {"BLOCK_C": block, "BLOCK_N": state, "num_warps": min(4, max(1, block * state // 256))}
