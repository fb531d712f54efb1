"""Tile sizes, which follow from shapes and types; the tuner's candidates, and the problems that it tries them on."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ssm_megatron.ops.backends.choices import Choice
from ssm_megatron.ops.backends.triton.platform import per_compiler
from ssm_megatron.ops.backends.triton.tiles import chunk_size, power_of_2
from ssm_megatron.ops.backends.triton.trials import Tensors, Trial
from ssm_megatron.ops.backends.triton.tuning import Table, choose
from ssm_megatron.ops.conv.interface import ConvInputs
from ssm_megatron.parallel.segments import Segments

# Up to this width the backward kernel recomputes the activation at each of its W shifts, and so makes one pass.
FUSED_CONV_TAPS = 4


@per_compiler
def is_sliding_conv(taps: int) -> bool:
    """Whether the windows fit in registers."""
    return taps <= 8


def _slide(runs: int, unroll: int, channels: int) -> dict[str, int]:
    """A warp to a run. `unroll` must divide 16, the shortest run."""
    return {"RUNS": runs, "UNROLL": unroll, "BLOCK_C": channels, "num_warps": runs, "num_stages": 1}


_SLIDING_CONV = {
    "forward": [_slide(4, 8, 128), _slide(4, 4, 256), _slide(4, 8, 256), _slide(4, 16, 128)],
    "backward": [_slide(4, 4, 128), _slide(4, 8, 128), _slide(4, 8, 64), _slide(4, 2, 256)],
}


def sliding_conv_candidates(interpreted: bool) -> Table:
    if interpreted:  # it pays for each operation, whatever its size
        return {part: [_slide(16, 2, 256)] for part in _SLIDING_CONV}
    return _SLIDING_CONV


def sliding_conv_run(segments: Segments, blocks: int, interpreted: bool) -> int:
    """The tokens of one run. Each also loads a window's worth of its neighbours'."""
    return 4 if interpreted else chunk_size(segments, max(1, blocks // 2), 64, 512) // 4


@per_compiler
def conv_candidates(taps: int, interpreted: bool) -> Table:
    sizes = [(32, 256)] if interpreted else [(16, 64), (32, 64), (16, 128)]
    forward = [{"TILE": tile, "BLOCK_C": block, "num_warps": 4, "num_stages": 1} for tile, block in sizes]
    return {"forward": forward, "backward": [each | {"BLOCK_W": power_of_2(taps)} for each in forward]}


def is_wide_conv(taps: int, channels_per_filter: int) -> bool:
    """Whether matrix products pay. Their tiles are at least 16 channels wide."""
    return taps > 16 and channels_per_filter >= 4


@per_compiler
@functools.cache
def wide_conv_candidates(channels_per_filter: int, dtype: torch.dtype) -> Table:
    block = min(64, max(16, power_of_2(channels_per_filter)))
    if dtype == torch.float32:
        tile, launches = 32, [(64, 1)]
    else:  # columns and stages
        tile, launches = 64, [(64, 1), (128, 1)] if torch.version.hip else [(128, 2), (64, 3), (128, 3)]
    candidates = [
        {"TILE": tile, "RUNS": size // block, "BLOCK_C": block, "STAGES": stages} for size, stages in launches
    ]
    return {"outputs": candidates, "products": candidates}


@per_compiler
def step_tiles(capacity: int, interpreted: bool) -> dict[str, int]:
    return {"TILE": min(16, power_of_2(max(2, capacity))), "BLOCK_C": 256 if interpreted else 64, "num_warps": 1}


class ConvTrial(Trial):
    operator = "causal_conv"

    def plausible(self, name: str, values: Tensor) -> Tensor:
        return values / math.sqrt(values.shape[1]) if name == "weight" else values

    def state(self) -> tuple[tuple[int, ...], torch.dtype]:
        x = self.tensors["x"]
        return (self.tensors["weight"].shape[1] - 1, x.shape[2]), x.dtype

    def run(self, kernels: Any, tensors: dict[str, Tensor], dy: Tensor, d_leaving: Tensor | None) -> Tensors:
        conv, x, weight, bias = kernels.causal_conv(*map(tensors.get, ("x", "weight", "bias")))
        call = ConvInputs(x, weight, bias, tensors.get("entering")), self.options["silu"], self.segments
        with torch.no_grad():
            y, (dx, d_weight, d_bias, d_entering) = conv.forward(*call), conv.backward(*call, dy, None)
        if len(weight) != len(tensors["weight"]):  # this backend gave each channel a filter of its own
            d_weight = d_weight.unflatten(0, (len(tensors["weight"]), -1)).sum(1)
        return {"y": y, "d_x": dx, "d_weight": d_weight, "d_bias": d_bias, "d_entering": d_entering}


def chosen(table: Table, inputs: ConvInputs, silu: bool) -> Choice:
    return choose(ConvTrial, table, inputs._asdict() | {"entering": None}, silu=silu)
