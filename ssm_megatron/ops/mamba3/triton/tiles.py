"""Tile sizes, which follow from shapes and types; the tuner's candidates, and the problems that it tries them on."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ssm_megatron.ops.backends.triton.tiles import power_of_2
from ssm_megatron.ops.backends.triton.trials import ScanTrial
from ssm_megatron.ops.backends.triton.tuning import Table
from ssm_megatron.ops.mamba3.interface import Mamba3Inputs, Mamba3Options
from ssm_megatron.ops.ssd.triton.tiles import fitting_candidates, ssd_tiles

_ENOUGH_PROGRAMS = 2112  # sixteen for each multiprocessor of an H100

# Each kernel's candidates: warps, and the pipeline stages of its loop.
_LAUNCHES = {
    "walk_states": [(4, 2), (4, 3), (4, 1)],
    "walk_ranks": [(4, 1), (4, 2)],  # with two stages, only one program fits a multiprocessor
    "span_gradients": [(4, 1), (8, 1)],
    "sum_turned_gradients": [(4, 3), (4, 2), (4, 1)],
}


class Mamba3Tiles(NamedTuple):
    rows: int  # of a span: its tokens' ranks
    head: int
    state: int
    pairs: int  # of columns, in a row of the rotations
    part: int  # the columns of B and C whose gradients one program sums
    table_rows: int  # those that Mamba-2's table of decays has too
    dtype: torch.dtype


def mamba3_tiles(state_size: int, pairs: int, dtype: torch.dtype) -> Mamba3Tiles:
    """A program holds as much of a state as Mamba-2's does."""
    shared, state = ssd_tiles(state_size, dtype), max(32, power_of_2(state_size))
    return Mamba3Tiles(shared.tokens, shared.head, state, max(8, power_of_2(pairs)), 32, shared.rows, dtype)


def mamba3_splits(programs: int, heads: int) -> int:
    """The programs that share a group's `heads`: as few as still fill a GPU."""
    return max(1, min(heads // 2, _ENOUGH_PROGRAMS // programs))


@functools.cache
def mamba3_candidates(tiles: Mamba3Tiles) -> Table:
    return fitting_candidates(_LAUNCHES, tiles.state, tiles.dtype)


class Mamba3Trial(ScanTrial):
    operator, inputs, tokens = "mamba3", Mamba3Inputs, ("x", "dt", "A", "B", "C", "trapezoid", "angles", "z")

    def plausible(self, name: str, values: Tensor) -> Tensor:
        if name in ("dt", "A"):
            return values.abs() * (0.1 if name == "dt" else -0.1)
        return values.sigmoid() if name == "trapezoid" else values

    def state(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (*self.tensors["x"].shape[3:], self.tensors["B"].shape[-1]), torch.float32

    def scan_options(self) -> Mamba3Options:
        return Mamba3Options()
