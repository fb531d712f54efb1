"""Tile sizes, which follow from shapes and types; the tuner's candidates, and the problems that it tries them on."""

import functools

import torch
from torch import Tensor

from ssm_megatron.ops.backends.choices import Candidate
from ssm_megatron.ops.backends.triton.platform import per_compiler
from ssm_megatron.ops.backends.triton.tiles import power_of_2
from ssm_megatron.ops.backends.triton.trials import ScanTrial
from ssm_megatron.ops.backends.triton.tuning import Table
from ssm_megatron.ops.modal.modes import ModalInputs


@per_compiler
@functools.cache
def modal_candidates(modes: int, parts: int, channels: int, dtype: torch.dtype, interpreted: bool) -> Table:
    state, names = power_of_2(modes), ("summaries", "outputs", "gradients")

    def by_tokens(tile: int, block: int, warps: int = 1) -> Candidate:
        return {"design": "tokens", "TILE": tile, "BLOCK_C": block, "BLOCK_N": state, "num_warps": warps}

    def by_products(warps: int, stages: int) -> Candidate:
        return {"design": "products", "BLOCK_C": 16, "BLOCK_N": max(16, state), "STAGES": stages, "num_warps": warps}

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


class ModalTrial(ScanTrial):
    operator, inputs = "modal_conv", ModalInputs

    def plausible(self, name: str, values: Tensor) -> Tensor:
        return torch.cat([-0.02 * values[..., :1].exp(), values[..., 1:]], -1) if name == "log_poles" else values

    def state(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (self.tensors["x"].shape[2], self.tensors["log_poles"][0].numel()), torch.float32
