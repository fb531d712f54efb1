"""Tile sizes, which follow from shapes and types; the tuner's candidates, and the problems that it tries them on."""

import functools
from typing import Any

import torch
from torch import Tensor

from ssm_megatron.ops.backends.triton.platform import per_compiler
from ssm_megatron.ops.backends.triton.tiles import power_of_2
from ssm_megatron.ops.backends.triton.trials import Tensors, Trial
from ssm_megatron.ops.backends.triton.tuning import Table
from ssm_megatron.ops.norm.interface import NormOptions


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


class NormTrial(Trial):
    operator, tokens, has_rows = "gated_rms_norm", ("x", "z"), False

    def run(self, kernels: Any, tensors: dict[str, Tensor], dy: Tensor, d_leaving: Tensor | None) -> Tensors:
        leaves, width = [tensor.requires_grad_() for tensor in tensors.values()], self.options["width"]
        options = NormOptions(1e-5, width, width, self.options["norm_before_gate"], None)
        y = kernels.gated_rms_norm(*map(tensors.get, ("x", "weight", "z", "bias")), options)
        gradients = torch.autograd.grad(y, leaves, dy)
        return {"y": y} | {f"d_{name}": gradient for name, gradient in zip(tensors, gradients, strict=True)}
