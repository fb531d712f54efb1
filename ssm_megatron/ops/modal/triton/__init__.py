"""Launches the modal convolution, each pass either token by token or as matrix products."""

import functools
from typing import Any

import torch
from torch import Tensor

from ssm_megatron.ops.backends.interface import Gradients, Relay
from ssm_megatron.ops.backends.triton.platform import grid
from ssm_megatron.ops.backends.triton.relay import reach_chunks
from ssm_megatron.ops.backends.triton.tables import (
    chunk_table,
    contiguous,
    like,
    strided,
    with_adjacent_channels,
    with_strides,
)
from ssm_megatron.ops.backends.triton.tiles import cdiv, chunk_size, is_interpreted, power_of_2, state_tiles
from ssm_megatron.ops.backends.triton.tuning import choose
from ssm_megatron.ops.modal.modes import ModalInputs
from ssm_megatron.ops.modal.triton import tiles
from ssm_megatron.ops.modal.triton.product_kernels import (
    AGES,
    LANES,
    STEP,
    multiply_mode_gradients,
    multiply_modes,
    tabulate_powers,
)
from ssm_megatron.ops.modal.triton.step_kernels import modal_step
from ssm_megatron.ops.modal.triton.walk_kernels import LOG_POLES, modal_gradients, modal_walk, tabulate_modes
from ssm_megatron.parallel.segments import Segments

# A pole's rounding compounds with each token of a chunk, while the decay between chunks is computed afresh.
_LONGEST_CHUNK = 256
_TABLE_BLOCK = 256


class _Launcher:
    def __init__(self, inputs: ModalInputs, segments: Segments) -> None:
        self.x, self.D = with_adjacent_channels(inputs.x), contiguous(inputs.D)
        channels, (groups, count, parts) = self.x.shape[2], inputs.log_poles.shape
        self.sizes = channels, count, parts
        candidates = tiles.modal_candidates(count, parts, channels, self.x.dtype, is_interpreted(self.x))
        self.choice = choose(tiles.ModalTrial, candidates, inputs._asdict())
        size = chunk_size(segments, max(1, channels // 256), 64, _LONGEST_CHUNK)
        self.table = chunk_table(segments, size, 1, self.x.device)
        self.modes = self.floats(3, count, parts, channels)
        grid(tabulate_modes, count * cdiv(channels, _TABLE_BLOCK))(
            inputs.log_poles.contiguous(), inputs.residues.contiguous(), self.modes, groups, *self.sizes, _TABLE_BLOCK
        )

    def floats(self, *shape: int) -> Tensor:
        return self.x.new_empty(shape, dtype=torch.float32)

    @functools.cached_property
    def powers(self) -> tuple[Tensor, Tensor]:
        channels, count, parts = self.sizes
        tables = self.floats(channels, parts, count, AGES.value), self.floats(channels, STEP.value)
        grid(tabulate_powers, channels)(self.modes, *tables, *self.sizes, power_of_2(count), num_warps=1)
        return tables

    def plan(self, part: str) -> tuple[bool, int, int, dict[str, Any]]:
        """Whether it takes products, the programs of one block of channels and of all, and their constants."""
        constants = dict(self.choice[part])
        products = constants.pop("design") == "products"
        programs = cdiv(self.table.chunks, LANES.value if products else 1)
        return products, programs, programs * cdiv(self.sizes[0], constants["BLOCK_C"]), constants

    def walk(self, x: Tensor, y: Tensor | None, entering: Tensor | None, added: Tensor | None, reverse: bool) -> None:
        products, _, programs, constants = self.plan("summaries" if y is None else "outputs")
        arguments = (*strided(x, y), entering, added, self.modes, self.D, self.table.entries)
        if products:
            arguments += (*self.powers, self.table.chunks)
        grid(multiply_modes if products else modal_walk, programs)(*arguments, *self.sizes, reverse, **constants)

    def convolve(self, x: Tensor, y: Tensor, relay: Relay, reverse: bool) -> Tensor:
        """Fills `y`, and returns what reached each chunk."""
        added = self.floats(self.table.chunks, *self.modes.shape[1:])
        self.walk(x, None, None, added, reverse)
        reaching = reach_chunks(added, self.modes[LOG_POLES.value], None, self.table, relay, reverse)
        self.walk(x, y, reaching, None, reverse)
        return reaching

    def gradients(self, dy: Tensor, entering: Tensor | None, d_leaving: Tensor) -> tuple[Tensor, Tensor]:
        """Shares of those of log_poles and residues, and of D."""
        products, shares, programs, constants = self.plan("gradients")
        sums, dD = self.floats(shares, 2, *self.modes.shape[1:]), self.floats(shares, self.sizes[0])
        arguments = (*strided(self.x, dy), entering, d_leaving, sums, dD, self.modes, self.table.entries)
        if products:
            arguments += (self.powers[0], self.floats(*dD.shape, STEP.value, STEP.value), self.table.chunks)
        grid(multiply_mode_gradients if products else modal_gradients, programs)(*arguments, *self.sizes, **constants)
        return sums, dD


def forward(inputs: ModalInputs, options: None, segments: Segments, relay: Relay) -> tuple[Tensor, Gradients]:
    launcher = _Launcher(inputs, segments)
    y = like(launcher.x, segments)
    return y, (launcher.convolve(launcher.x, y, relay, reverse=False),)


def backward(
    inputs: ModalInputs, options: None, segments: Segments, relay: Relay, kept: Gradients, dy: Tensor
) -> Gradients:
    launcher, dy = _Launcher(inputs, segments), with_adjacent_channels(dy)
    dx = like(launcher.x, segments)
    sums, dD = launcher.gradients(dy, kept[0], launcher.convolve(dy, dx, relay, reverse=True))
    by_group = sums.unflatten(-1, (len(inputs.log_poles), -1)).sum((0, -1))
    return dx, *by_group.permute(0, 3, 1, 2), None if inputs.D is None else dD.sum(0)


def step(state: Tensor, inputs: ModalInputs, slots: Tensor | None) -> Tensor:
    x, log_poles, residues, D = inputs
    (rows, channels), (groups, modes, parts), y = x.shape, log_poles.shape, x.new_empty(x.shape)
    constants = state_tiles(modes, channels, parts, is_interpreted(state))
    grid(modal_step, rows * cdiv(channels, constants["BLOCK_C"]))(
        *(*with_strides(state, 4), *with_strides(x, 2), y),
        *(log_poles.contiguous(), residues.contiguous(), contiguous(D), contiguous(slots), len(state)),
        C=channels,
        PER_FILTER=channels // groups,
        N=modes,
        PARTS=parts,
        **constants,
    )
    return y
