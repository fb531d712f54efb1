from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ssm_megatron.ops.arguments import Shapes
from ssm_megatron.ops.backends import Backend
from ssm_megatron.ops.backends.derivatives import FirstOrder, link
from ssm_megatron.ops.backends.interface import Gradients
from ssm_megatron.ops.backends.splitting import Destination, Destinations
from ssm_megatron.ops.compiling import compilable, compilable_step
from ssm_megatron.ops.conv.interface import Conv, ConvInputs
from ssm_megatron.ops.dispatch import Operator
from ssm_megatron.ops.sequence import Result, on_device, run_on_segments
from ssm_megatron.parallel.boundaries import Boundaries
from ssm_megatron.parallel.context import ContextParallel, Placement
from ssm_megatron.parallel.halo import Halos, Heads

CAUSAL_CONV = Operator("causal_conv", __package__)
CONV_UPDATE = Operator("conv_update", __package__, ("torch", "triton"))

_Call = tuple[Conv, bool, Placement, Halos | None, Destination | None]  # the flag is `silu`


def _empty_state(sequences: int, x: Tensor, weight: Tensor, state: Tensor | None, **others: Any) -> Tensor:
    dtype = x.dtype if state is None else torch.promote_types(x.dtype, state.dtype)
    return x.new_empty(sequences, weight.shape[-1] - 1, x.shape[-1], dtype=dtype)


@compilable(_empty_state)
def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    state: Tensor | None = None,
    return_state: bool = False,
    cu_seqlens: Boundaries | None = None,
    mask: Tensor | None = None,
    cp: ContextParallel | None = None,
    backend: str | Backend = "auto",
    gradient_out: Destinations | None = None,
) -> tuple[Tensor, Tensor | None]:
    """A depthwise causal convolution. Returns (y, leaving state or None).

    x [B,L,C]. weight [C,W], or [G,W] shared by neighbouring channels; its last tap meets the current token.
    bias [C]. activation None, "silu" or "swish". state [S,W-1,C], oldest input first.
    """
    shapes = _checked("causal_conv", x, weight, bias, activation)
    placement, halo = shapes.locate(x, cu_seqlens, mask, cp), shapes["W-1"]
    shapes.check_optional("state", state, "S W-1 C")
    dx_out = shapes.check_destinations(gradient_out, "x").get("x")
    kernels = CAUSAL_CONV.select(backend, x, weight, bias, state)

    def convolve(placement: Placement, x: Tensor) -> Result:
        conv, *arguments = kernels.causal_conv(x, weight, bias)
        halos = None
        if return_state or (halo and placement.group is not None):
            halos = Halos(placement, halo, state is not None, return_state, x.device)
        return _Convolution.apply((conv, activation is not None, placement, halos, dx_out), *arguments, state)

    return run_on_segments(convolve, {"x": x}, mask, placement, cp, halo * shapes["C"] * x.element_size())


@compilable_step
def conv_update(
    state: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    positions: Tensor | None = None,
    slots: Tensor | None = None,
    backend: str | Backend = "auto",
) -> Tensor:
    """`causal_conv` of x [B,L,C] after the inputs in `state` [S,T,C], which then holds the newest T >= W-1.

    `state` is oldest first. With `positions` [B] it is a ring instead: a row's token t goes to (position + t) % T.
    """
    shapes = _checked("conv_update", x, weight, bias, activation)
    shapes.check_row_indices("positions", positions)
    shapes.check_slots(slots)
    shapes.check("state", state, "S W-1 C", "S T C")
    if state.shape[1] < shapes["W-1"]:
        raise shapes.error(f"the state must hold at least W-1={shapes['W-1']} inputs, not {state.shape[1]}")

    kernels = CONV_UPDATE.select(backend, x, state, weight, bias)
    with on_device(x.device):
        return kernels.step(state, ConvInputs(x, weight, bias), activation is not None, positions, slots)


def _checked(operator: str, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Shapes:
    shapes = Shapes(operator)
    shapes.check("x", x, "B L C")
    shapes.check("weight", weight, "G W")
    shapes.check_divides("G", "C")
    shapes.check_optional("bias", bias, "C")
    if activation not in (None, "silu", "swish"):
        raise shapes.error(f"activation must be None, 'silu' or 'swish', not {activation!r}")
    shapes.sizes["W-1"] = shapes["W"] - 1
    return shapes


class _Convolution(FirstOrder):
    """One node for the kernel and its halo exchange, which runs beside it.

    Only a segment's first W-1 outputs, its head, read the halo. Forward convolves all tokens without one, and then
    the heads again. Backward starts with the heads, since the halo's gradient needs nothing else.
    """

    @staticmethod
    def forward(ctx: Any, call: _Call, x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor | None) -> Result:
        conv, silu, placement, halos, _ = ctx.call = call
        entering = leaving = None
        if state is not None and placement.group is None and weight.shape[1] > 1:
            entering = state.contiguous()
        if halos:
            halos.send(x)
        y = conv.forward(ConvInputs(x, weight, bias, entering), silu, placement.segments)
        if halos:
            received, leaving = halos.receive(state)
            if heads := halos.heads:
                entering = received
                y[heads.positions] = conv.forward(_of_heads(heads, x, weight, bias, entering), silu, heads.segments)
        ctx.save_for_backward(x, weight, bias, entering, link(state))
        # Autograd forbids changing an output in place if it is a view, and detaching hides that.
        return y.detach(), None if leaving is None else leaving.detach()

    @staticmethod
    def gradients(ctx: Any, saved: Sequence[Any], dy: Tensor, d_leaving: Tensor | None) -> Gradients:
        (conv, silu, placement, halos, dx_out), inputs = ctx.call, ConvInputs(*saved[:-1])
        x, entering = inputs.x, inputs.entering
        with on_device(dy.device):
            if halos:
                heads, d_halos = halos.heads, None
                if heads:
                    of_heads = _of_heads(heads, *inputs)
                    *_, d_halos = conv.backward(of_heads, silu, heads.segments, dy[heads.positions], None)
                d_given = halos.send_back(x, d_halos, d_leaving)
            dx, d_weight, d_bias, d_state = conv.backward(inputs, silu, placement.segments, dy, dx_out)
            if halos:
                halos.receive_back(dx := dx.to(x.dtype))
                is_direct = entering is not None and not heads
                d_state = d_given + d_state.to(entering) if is_direct else d_given
        return None, dx, d_weight, d_bias, d_state if ctx.needs_input_grad[4] else None


def _of_heads(heads: Heads, x: Tensor, weight: Tensor, bias: Tensor | None, entering: Tensor | None) -> ConvInputs:
    assert entering is not None
    return ConvInputs(x[heads.positions].contiguous(), weight, bias, entering[heads.owners])
