"""Tile sizes, which follow from shapes and types; the tuner's candidates, and the problems that it tries them on."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ssm_megatron.ops.backends.triton.platform import ASCEND, per_compiler
from ssm_megatron.ops.backends.triton.tiles import cdiv, power_of_2, product_type
from ssm_megatron.ops.backends.triton.trials import ScanTrial, Tensors
from ssm_megatron.ops.backends.triton.tuning import Table
from ssm_megatron.ops.delta.interface import DeltaInputs, DeltaOptions
from ssm_megatron.parallel.segments import Segments

_MULTIPROCESSORS = 132  # of an H100, each of which holds one walk
_SHORTEST_CHUNK = 512  # below this, linking the chunks outweighs walking them
_WORTH_CUTTING = 2.5  # times an even share of the tokens; summaries nearly double the work of the walks


class DeltaTiles(NamedTuple):
    tokens: int
    keys: int  # all of a head's key channels
    values: int  # the state's columns that one program walks
    block: int  # the channels that one turn of an inner loop takes
    dtype: torch.dtype  # of the products

    def constants(self) -> dict[str, Any]:
        blocks = {"BLOCK_K": self.keys, "BLOCK_V": self.block, "BLOCK_C": self.block}
        return {"TILE": self.tokens, "LEVELS": self.tokens.bit_length() - 1, **blocks, **product_type(self.dtype)}


def product_dtype(inputs: DeltaInputs) -> torch.dtype:
    """float16 is widened: norms scale the products' operands, which would then leave its range."""
    return torch.bfloat16 if inputs.q.dtype == inputs.k.dtype == inputs.v.dtype == torch.bfloat16 else torch.float32


@per_compiler
def delta_tiles(key_size: int, dtype: torch.dtype, tensor_memory: bool = False) -> DeltaTiles:
    """With 64 rows, the products of a walk would need more `tensor_memory` than a GPU has."""
    keys = max(64, power_of_2(key_size))  # a Hopper product has at least 64 rows
    side = (32 if dtype == torch.float32 or tensor_memory else 64) // (1 + (keys > 128))
    return DeltaTiles(side, keys, side, min(32, side), dtype)


@per_compiler
def step_tiles(key_size: int, value_size: int) -> dict[str, int]:
    """No two warps may hold one element of the state, or one could read the other's result."""
    keys = power_of_2(key_size)
    values = min(power_of_2(value_size), 4096 // keys)
    return {"BLOCK_K": keys, "BLOCK_V": values, "num_warps": min(4, max(1, keys * values // 256))}


@functools.cache
def delta_candidates(tiles: DeltaTiles, by_channel: bool, shared_kib: int) -> Table:
    """Each part is a kernel. STAGES are those of its pipeline; a walk loads while it multiplies from 3 on."""
    has_room = tiles.dtype == torch.bfloat16 and tiles.keys <= 128 and shared_kib > 64

    def launches(*stages: int) -> list[dict[str, int]]:
        pairs = [(4, count) for count in stages] if has_room and stages[0] > 1 else [(4, 1), (8, 1)]
        return [{"num_warps": warps, "STAGES": count} for warps, count in pairs]

    # A stage of a walk takes 72 KiB, or up to 120 with the copies that a decay for each channel needs.
    if by_channel:
        walks, walks_back = launches(1), launches(2, 1) if shared_kib > 99 else launches(1)
    else:
        walks = walks_back = launches(3, 2, 1) if shared_kib > 163 else launches(2, 1)
    block = tiles.block if by_channel or not has_room else tiles.keys
    prepare = [{"num_warps": 4, "BLOCK_C": size} for size in (block, block // 2) if size >= 16]
    if has_room and not by_channel and not torch.version.hip:
        prepare[0]["maxnreg"] = 168  # with which three programs share a multiprocessor
    table = {"delta_prepare": prepare, "delta_walk": walks, "delta_walk_back": walks_back}
    if by_channel:
        return table | {"delta_channel_gradients": launches(3, 2, 1)}
    gradients = launches(2, 3)
    if has_room and tiles.values > tiles.block and shared_kib > 99:
        gradients.insert(0, gradients[0] | {"BLOCK_V": tiles.values})
    return table | {"delta_gradients": gradients}


def walks_in_pairs(programs: int) -> bool:
    """Whether a GPU has room for a second program beside each of a walk's."""
    return not ASCEND and 2 * programs <= _MULTIPROCESSORS


def delta_chunk_size(segments: Segments, programs_per_chunk: int) -> int:
    """Whole segments, unless they would leave most of a GPU idle. Then as many equal chunks as run side by side."""
    share = max(_SHORTEST_CHUNK, cdiv(segments.tokens, max(1, _MULTIPROCESSORS // programs_per_chunk)))
    return share if segments.longest > _WORTH_CUTTING * share else max(1, segments.longest)


class DeltaTrial(ScanTrial):
    """The tuner knows v as x."""

    operator, inputs, tokens = "delta_rule", DeltaInputs, ("x", "q", "k", "beta", "log_decay")

    def plausible(self, name: str, values: Tensor) -> Tensor:
        if name in ("q", "k"):
            return torch.nn.functional.normalize(values, dim=-1)
        if name == "beta":
            return values.sigmoid()
        return -0.01 * values.exp() if name == "log_decay" else values

    def state(self) -> tuple[tuple[int, ...], torch.dtype]:
        heads, values = self.tensors["x"].shape[2:]
        return (heads, self.tensors["k"].shape[-1], values), torch.float32

    def scan_options(self) -> DeltaOptions:
        return DeltaOptions(1.0, self.options["normalize_qk"], _SHORTEST_CHUNK if len(self.segments) > 1 else None)

    def run(self, kernels: Any, tensors: dict[str, Tensor], dy: Tensor, d_leaving: Tensor | None) -> Tensors:
        return super().run(kernels, tensors | {"v": tensors["x"]}, dy, d_leaving)
