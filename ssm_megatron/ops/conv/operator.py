from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ssm_megatron.ops.arguments import Shapes
from ssm_megatron.ops.backends import Backend
from ssm_megatron.ops.backends.interface import Gradients
from ssm_megatron.ops.backends.splitting import Destination, Destinations
from ssm_megatron.ops.compiling import compilable
from ssm_megatron.ops.conv.interface import Conv, ConvInputs
from ssm_megatron.ops.dispatch import Operator
from ssm_megatron.ops.sequence import Result, on_device, run_on_segments
from ssm_megatron.parallel.boundaries import Boundaries
from ssm_megatron.parallel.context import ContextParallel, Placement, locate_tokens
from ssm_megatron.parallel.halo import Halos, Heads

CAUSAL_CONV = Operator("causal_conv", __package__)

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
    shapes = Shapes("causal_conv")
    shapes.check("x", x, "B L C")
    shapes.check("weight", weight, "G W")
    shapes.check_divides("G", "C")
    shapes.check_optional("bias", bias, "C")
    shapes.check_mask(mask)
    if activation not in (None, "silu", "swish"):
        raise shapes.error(f"activation must be None, 'silu' or 'swish', not {activation!r}")
    placement, halo = locate_tokens(x, cu_seqlens, cp), shapes["W"] - 1
    shapes.sizes |= {"S": placement.sequences, "W-1": halo}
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


class _Convolution(torch.autograd.Function):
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
        ctx.save_for_backward(x, weight, bias, entering)
        # Autograd forbids changing an output in place if it is a view, and detaching hides that.
        return y.detach(), None if leaving is None else leaving.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, d_leaving: Tensor | None) -> Gradients:
        (conv, silu, placement, halos, dx_out), inputs = ctx.call, ConvInputs(*ctx.saved_tensors)
        x, entering = inputs.x, inputs.entering
        with on_device(dy.device):
            if halos:
                heads, d_heads = halos.heads, None
                if heads:
                    d_heads = conv.backward(_of_heads(heads, *inputs), silu, heads.segments, dy[heads.positions], None)[
                        3
                    ]
                d_given = halos.send_back(x, d_heads, d_leaving)
            dx, d_weight, d_bias, d_state = conv.backward(inputs, silu, placement.segments, dy, dx_out)
            if halos:
                halos.receive_back(dx := dx.to(x.dtype))
                is_direct = entering is not None and not heads
                d_state = d_given + d_state.to(entering) if is_direct else d_given
        return None, dx, d_weight, d_bias, d_state if ctx.needs_input_grad[4] else None


def _of_heads(heads: Heads, x: Tensor, weight: Tensor, bias: Tensor | None, entering: Tensor | None) -> ConvInputs:
    assert entering is not None
    return ConvInputs(x[heads.positions].contiguous(), weight, bias, entering[heads.owners])
