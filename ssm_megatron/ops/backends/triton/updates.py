"""Launches the decode steps. Each is one kernel, and nothing is read on the host."""

import math

import triton
from torch import Tensor

from ssm_megatron.ops.backends.interface import ModalInputs, ScanInputs, ScanOptions
from ssm_megatron.ops.backends.triton import tiles
from ssm_megatron.ops.backends.triton.platform import grid
from ssm_megatron.ops.backends.triton.tables import contiguous
from ssm_megatron.ops.backends.triton.update_kernels import conv_step, modal_step, scan_step


def _with_strides(tensor: Tensor | None, dims: int) -> list[Tensor | int | None]:
    """A missing trailing dimension has a stride of zero."""
    return [tensor, *[*(() if tensor is None else tensor.stride()), *[0] * dims][:dims]]


def conv_update(
    state: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    positions: Tensor | None,
    slots: Tensor | None,
) -> Tensor:
    (rows, length, channels), y = x.shape, x.new_empty(x.shape)
    sizes = {"C": channels, "PER_FILTER": channels // len(weight), "W": weight.shape[1], "CAPACITY": state.shape[1]}
    constants = tiles.conv_step_tiles(state.shape[1])
    launch = grid(conv_step, rows * triton.cdiv(channels, constants["BLOCK_C"]))
    shared = (weight.contiguous(), contiguous(bias), contiguous(positions))
    for token in range(length):
        tokens = (*_with_strides(x[:, token], 2), y[:, token], y.stride(0))
        launch(
            *_with_strides(state, 3),
            *tokens,
            *shared,
            token,
            contiguous(slots),
            len(state),
            SILU=silu,
            **sizes,
            **constants,
        )
    return y


def scan_update(state: Tensor, inputs: ScanInputs, options: ScanOptions, slots: Tensor | None) -> Tensor:
    (rows, heads, head_dim), y = inputs.x.shape, inputs.x.new_empty(inputs.x.shape)
    constants, A = tiles.step_tiles(state.shape[3], head_dim), inputs.A
    strided = [(state, 4), *((t, 3) for t in (inputs.x, inputs.z, inputs.dt, inputs.B, inputs.C, A))]
    grid(scan_step, rows * heads * triton.cdiv(head_dim, constants["BLOCK_C"]))(
        *(item for pair in (*strided, (inputs.D, 2), (inputs.dt_bias, 2)) for item in _with_strides(*pair)),
        *(y, *map(float, options.dt_limit or (-math.inf, math.inf))),
        *(contiguous(slots), len(state), heads, heads // inputs.B.shape[1]),
        P=head_dim,
        N=state.shape[3],
        SOFTPLUS=options.dt_softplus,
        ONE_RATE=not any(A.stride()[1:]),
        **constants,
    )
    return y


def modal_update(state: Tensor, inputs: ModalInputs, slots: Tensor | None) -> Tensor:
    (rows, channels), (groups, modes, parts), y = (
        inputs.x.shape,
        inputs.log_poles.shape,
        inputs.x.new_empty(inputs.x.shape),
    )
    constants = tiles.step_tiles(modes, channels, parts)
    grid(modal_step, rows * triton.cdiv(channels, constants["BLOCK_C"]))(
        *(*_with_strides(state, 4), *_with_strides(inputs.x, 2), y),
        *(
            inputs.log_poles.contiguous(),
            inputs.residues.contiguous(),
            contiguous(inputs.D),
            contiguous(slots),
            len(state),
        ),
        C=channels,
        PER_FILTER=channels // groups,
        N=modes,
        PARTS=parts,
        **constants,
    )
    return y
