"""The `causal_conv1d` package. Its tensors have channels before tokens."""

from typing import Any

import torch
from torch import Tensor

from ssm_megatron import ops
from ssm_megatron.dropins.documents import Documents, check_boundaries
from ssm_megatron.ops.arguments import Shapes


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """x [B,C,L]. weight [C,W]. bias [C]. seq_idx [B,L], negative for padding. States [B,C,W-1].

    Returns y [B,C,L], or (y, final states).
    """
    shapes = Shapes("causal_conv1d_fn")
    shapes.check("x", x, "B C L")
    check_filter(shapes, weight, activation)
    shapes.check_optional("initial_states", initial_states, "B C W-1")
    shapes.check_optional("final_states_out", final_states_out, "B C W-1")
    if final_states_out is not None and not return_final_states:
        raise shapes.error("final_states_out is written only with return_final_states=True")

    # A copy, because the backward needs it and `final_states_out` may be the same buffer.
    entering = None if initial_states is None else initial_states.mT.clone(memory_format=torch.contiguous_format)
    documents = Documents(shapes, seq_idx)
    y, leaving = convolve_documents(documents, x.mT, weight, bias, activation, entering, return_final_states)
    y = _laid_out_like(x, y)
    if leaving is None:
        return y
    final = documents.final_states(leaving, skip_padding=True).mT
    if final_states_out is None:
        return y, final.to(x.dtype)
    # The gradient flows through an alias, so that a buffer used again does not chain one step's graph to the next.
    return y, (final_states_out.detach() if final.requires_grad else final_states_out).copy_(final)


def convolve_documents(
    documents: Documents,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    row_states: Tensor | None = None,
    return_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`ops.causal_conv` of x [B,L,C], which gives zero for padding."""
    tokens = {"x": x, "mask": None if documents.padding is None else ~documents.padding}
    return documents.run(
        ops.causal_conv, tokens, row_states, weight=weight, bias=bias, activation=activation, return_state=return_state
    )


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Convolves x [B,C] or [B,C,L] after `conv_state` [S,C,T], and moves it into that state in place.

    `cache_seqlens` [B] makes the state a ring. `conv_state_indices` [B] picks its rows; a negative one is padding.
    """
    shapes = Shapes("causal_conv1d_update")
    shapes.check("x", x, "B C", "B C L")
    check_filter(shapes, weight, activation)
    rows = "B" if conv_state_indices is None else "S"
    shapes.check("conv_state", conv_state, f"{rows} C W-1", f"{rows} C T")
    tokens = x[:, None] if x.dim() == 2 else x.mT
    y = ops.conv_update(
        conv_state.mT, tokens, weight, bias, activation=activation, positions=cache_seqlens, slots=conv_state_indices
    )
    return y[:, 0].contiguous() if x.dim() == 2 else _laid_out_like(x, y)


@torch.no_grad()
def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """[S,C,state_len]: the last tokens of each document of x [L,C], after zeros if it has too few."""
    shapes = Shapes("causal_conv1d_varlen_states")
    shapes.check("x", x, "L C")
    check_boundaries(shapes, cu_seqlens)
    if state_len < 0:
        raise shapes.error(f"state_len must not be negative, but is {state_len}")
    if len(x) == 0:
        return x.new_zeros(len(cu_seqlens) - 1, state_len, shapes["C"]).mT
    edges = cu_seqlens.to(x.device)[:, None]
    tokens = edges[1:] + torch.arange(-state_len, 0, device=x.device)
    return x[tokens.clamp(min=0)].masked_fill((tokens < edges[:-1])[..., None], 0).mT


@torch.no_grad()
def causal_conv1d_fwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> Tensor:
    """The forward half of `causal_conv1d_fn`, for callers that write their own autograd function."""
    keeps_states, activation = final_states_out is not None, "silu" if silu_activation else None
    result = causal_conv1d_fn(x, weight, bias, seq_idx, initial_states, keeps_states, final_states_out, activation)
    return result[0] if isinstance(result, tuple) else result


@torch.enable_grad()
def causal_conv1d_bwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor | None,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> tuple[Tensor | None, ...]:
    """The gradients of x, weight, bias and the initial states. That of x is written into `dx`, if one is given."""
    if initial_states is None and return_dinitial_states:
        initial_states = x.new_zeros(*x.shape[:2], weight.shape[1] - 1)
    given = {"x": x, "weight": weight, "bias": bias, "initial_states": initial_states}
    leaves: dict[str, Any] = {name: t.detach().requires_grad_() for name, t in given.items() if t is not None}
    activation = "silu" if silu_activation else None
    outputs = causal_conv1d_fn(
        **leaves, seq_idx=seq_idx, return_final_states=dfinal_states is not None, activation=activation
    )
    cotangents = [dout] if dfinal_states is None else [dout, dfinal_states]
    found = dict(zip(leaves, torch.autograd.grad(outputs, list(leaves.values()), cotangents), strict=True))
    dx = found["x"] if dx is None else dx.copy_(found["x"])
    return dx, found["weight"], found.get("bias"), found["initial_states"] if return_dinitial_states else None


def causal_conv1d_update_function(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
) -> Tensor:
    activation = "silu" if silu_activation else None
    return causal_conv1d_update(x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices)


def check_filter(shapes: Shapes, weight: Tensor, activation: str | None) -> None:
    if activation not in (None, "silu", "swish"):
        raise NotImplementedError(f"{shapes.operator}: activation must be None, 'silu' or 'swish', not {activation!r}")
    shapes.check("weight", weight, "C W")
    shapes.sizes["W-1"] = shapes["W"] - 1


def _laid_out_like(x: Tensor, y: Tensor) -> Tensor:
    """y [B,L,C] as [B,C,L], with channels adjacent in memory if those of `x` are. Callers `view` the result."""
    return y.contiguous().mT if x.stride(1) == 1 else y.mT.contiguous()
