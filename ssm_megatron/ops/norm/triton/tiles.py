"""Tile sizes, which follow from shapes and types, and the candidates that the tuner chooses from."""

import functools

from ssm_megatron.ops.backends.triton.platform import per_compiler
from ssm_megatron.ops.backends.triton.tiles import power_of_2
from ssm_megatron.ops.backends.triton.tuning import Table


@per_compiler
def norm_piece(width: int) -> int:
    """The channels of a group that one program holds."""
    return width


@per_compiler
@functools.cache
def norm_candidates(width: int) -> Table:
    block = power_of_2(width)
    tile, warps = min(64, max(1, 2048 // block)), min(16, max(4, block // 512))
    launches = dict.fromkeys(
        [(tile, warps), (tile, min(16, 2 * warps)), (tile, warps // 2), (max(1, tile // 2), warps)]
    )
    candidates = [{"TILE": tile, "BLOCK_C": block, "num_warps": warps} for tile, warps in launches]
    return {"forward": candidates, "backward": candidates}
