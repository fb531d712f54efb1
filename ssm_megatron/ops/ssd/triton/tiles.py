"""Tile sizes, which follow from shapes and types; the tuner's candidates, and the problems that it tries them on."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ssm_megatron.ops.backends.interface import ScanInputs, ScanOptions
from ssm_megatron.ops.backends.triton.platform import per_compiler
from ssm_megatron.ops.backends.triton.tiles import cdiv, power_of_2, product_type
from ssm_megatron.ops.backends.triton.trials import ScanTrial
from ssm_megatron.ops.backends.triton.tuning import Table
from ssm_megatron.parallel.segments import Segments

LONGEST_CHUNK = 2**15  # offsets within a chunk are 32-bit

_RESIDENT_WALKS = 264  # the programs that an H100 holds at once
_SHORTEST_CHUNK = 256  # below this, chunks' states outweigh their tokens
_CHUNK_COST, _SUMMARY_COST = 192, 0.35  # in tokens walked: of starting a chunk, and of one token's summary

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
    return fitting_candidates(_SSD_LAUNCHES, tiles.state, tiles.dtype)


def fitting_candidates(by_kernel: dict[str, list[tuple[int, int]]], state: int, dtype: torch.dtype) -> Table:
    table = {}
    for kernel, launches in by_kernel.items():
        if dtype == torch.float32 or state > 128 or torch.version.hip:  # stages would not fit
            warps = 4 if dtype == torch.float32 else launches[0][0]
            launches = [(warps, 1), (4 if warps == 8 else 8, 1)]
        table[kernel] = [{"num_warps": warps, "STAGES": stages} for warps, stages in launches]
    return table


@per_compiler
def ssd_tiles(state_size: int, dtype: torch.dtype) -> SsdTiles:
    """A program keeps a [head block, whole state] tile in registers; a wider head takes several programs."""
    state = max(64, power_of_2(state_size))  # a Hopper product has at least 64 rows
    if dtype == torch.float32:
        return SsdTiles(64, 32 if state == 64 else 16, 16 if state > 128 else 32, state, 64, dtype)
    return SsdTiles(128, 32, 32, state, 128, dtype) if state > 128 else SsdTiles(128, 64, 64, state, state, dtype)


def ssd_splits(spans: int, members: int) -> int:
    """The programs that share a group's `members` in each of its spans: as few as still fill a GPU."""
    return max(1, min(members // 2, _RESIDENT_WALKS // 2 // spans))


@functools.lru_cache(maxsize=64)
def ssd_chunk_size(segments: Segments, programs_per_chunk: int, span: int) -> int:
    """The whole spans that end soonest, by a count of the tokens that each of a GPU's resident programs walks.

    More chunks fill the GPU better, but all except a segment's last are walked once more for their summary.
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


class SsdTrial(ScanTrial):
    operator, inputs, tokens = "ssd", ScanInputs, ("x", "dt", "B", "C", "z")

    def plausible(self, name: str, values: Tensor) -> Tensor:
        if name in ("dt", "dt_bias"):
            return values - 2 * (name == "dt") if self.options["dt_softplus"] else 0.1 * values.abs()
        return -0.1 * (0.7 * values).exp() if name == "A" else values

    def state(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (*self.tensors["x"].shape[2:], self.tensors["B"].shape[-1]), torch.float32

    def scan_options(self) -> ScanOptions:
        return ScanOptions(self.options["dt_softplus"], None, None)
