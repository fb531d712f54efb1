"""Launches the gated RMS norm."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ssm_megatron.ops.backends.derivatives import FirstOrder
from ssm_megatron.ops.backends.interface import Gradients
from ssm_megatron.ops.backends.triton.platform import grid
from ssm_megatron.ops.backends.triton.tables import contiguous, with_adjacent_channels
from ssm_megatron.ops.backends.triton.tiles import cdiv
from ssm_megatron.ops.backends.triton.tuning import choose
from ssm_megatron.ops.norm.interface import NormOptions
from ssm_megatron.ops.norm.triton import tiles
from ssm_megatron.ops.norm.triton.norm_kernels import norm_backward, norm_forward

_BACKWARD_PROGRAMS = 512


def gated_rms_norm(x: Tensor, weight: Tensor, z: Tensor | None, bias: Tensor | None, options: NormOptions) -> Tensor:
    if (piece := tiles.norm_piece(options.width)) < options.width:
        options = replace(options, width=piece, sum_over_ranks=partial(_sum_pieces, options.width // piece, options))
    return _GatedRmsNorm.apply(_rows(x), weight.contiguous(), z if z is None else _rows(z), contiguous(bias), options)


def _sum_pieces(pieces: int, whole: NormOptions, sums: Tensor) -> Tensor:
    """The pieces of a group that is too wide for one program share their sums, as ranks do."""
    total = sums.unflatten(1, (-1, pieces)).sum(2)
    if whole.sum_over_ranks is not None:
        total = whole.sum_over_ranks(total)
    return total[:, :, None].expand(-1, -1, pieces).contiguous().flatten(1)


def _rows(tensor: Tensor) -> Tensor:
    return with_adjacent_channels(tensor[None]).squeeze(0)  # indexing would copy the gradient


def _strided(*tensors: Tensor | None) -> list[Any]:
    return [value for tensor in tensors for value in (tensor, 0 if tensor is None else tensor.stride(0))]


def _choice(x: Tensor, weight: Tensor, z: Tensor | None, bias: Tensor | None, options: NormOptions) -> dict[str, Any]:
    tensors, table = {"x": x, "weight": weight, "z": z, "bias": bias}, tiles.norm_candidates(options.width)
    return choose(tiles.NormTrial, table, tensors, width=options.width, norm_before_gate=options.norm_before_gate)


def _launch(kernel: Callable[..., Any], inverse_rms: Tensor, options: NormOptions) -> None:
    count, groups = inverse_rms.shape
    kernel = partial(kernel, inverse_rms=inverse_rms, count=count, groups=groups, group_size=options.group_size)
    kernel = partial(kernel, WIDTH=options.width, GATE_FIRST=not options.norm_before_gate)
    if options.sum_over_ranks is None:
        kernel(sums=None, SUMS_ONLY=False, SUMS_GIVEN=False)
        return
    sums = torch.empty_like(inverse_rms)
    kernel(sums=sums, SUMS_ONLY=True, SUMS_GIVEN=False)
    kernel(sums=options.sum_over_ranks(sums), SUMS_ONLY=False, SUMS_GIVEN=True)


class _GatedRmsNorm(FirstOrder):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, z: Tensor | None, bias: Tensor | None, options: NormOptions
    ) -> Tensor:
        count, groups = len(x), x.shape[1] // options.width
        y, inverse_rms = x.new_empty(x.shape), x.new_empty(count, groups, dtype=torch.float32)
        constants = _choice(x, weight, z, bias, options)["forward"]
        kernel = grid(norm_forward, cdiv(count, constants["TILE"]) * groups)
        _launch(partial(kernel, *_strided(x, z), y, weight, bias, eps=options.eps, **constants), inverse_rms, options)
        ctx.save_for_backward(x, weight, z, bias, inverse_rms)
        ctx.options = options
        return y

    @staticmethod
    def gradients(ctx: Any, saved: Sequence[Any], dy: Tensor) -> Gradients:
        x, weight, z, bias, inverse_rms = saved
        count, groups = inverse_rms.shape
        constants = _choice(x, weight, z, bias, ctx.options)["backward"]
        walkers = max(1, min(cdiv(count, constants["TILE"]), _BACKWARD_PROGRAMS // groups))
        dx, dz, dz_out = x.new_empty(x.shape), None, ctx.options.dz_out
        if z is not None and (dz_out is None or (dz := dz_out(z)) is None):
            dz = z.new_empty(z.shape)
        d_weight = inverse_rms.new_empty(walkers, len(weight))
        d_bias = None if bias is None else torch.empty_like(d_weight)
        arguments = (*_strided(x, z, _rows(dy)), dx, *_strided(dz), weight, bias, d_weight, d_bias)
        kernel = partial(grid(norm_backward, walkers * groups), *arguments, walkers=walkers, **constants)
        _launch(kernel, inverse_rms, ctx.options)
        return dx, d_weight.sum(0), dz, None if d_bias is None else d_bias.sum(0), None
