"""Tile sizes, which follow from shapes and types; the tuner's candidates, and the problems that it tries them on."""

import functools

import torch

from ssm_megatron.ops.backends.triton.platform import per_compiler
from ssm_megatron.ops.backends.triton.tiles import power_of_2
from ssm_megatron.ops.backends.triton.tuning import Table
from ssm_megatron.ops.ssd.triton.tiles import SsdTrial


@per_compiler
@functools.cache
def selective_candidates(state_size: int, width: int, interpreted: bool) -> Table:
    """A thread to a channel, of the `width` in a group."""

    def launch(channels: int, stages: int) -> dict[str, int]:
        return {"TILE": 16, "BLOCK_N": 1, "BLOCK_C": channels, "STAGES": stages, "num_warps": channels // 32}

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


class SelectiveTrial(SsdTrial):
    operator = "selective_scan"
