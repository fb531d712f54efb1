"""The `_ref` functions, in plain torch and with none of our kernels, so that they can check the other drop-ins."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor

from ssm_megatron.dropins.conv import check_filter
from ssm_megatron.dropins.inner import compose
from ssm_megatron.dropins.residual_norm import add_branches, draw_mask
from ssm_megatron.dropins.selective import checked_selections
from ssm_megatron.ops.arguments import Shapes
from ssm_megatron.ops.backends.interface import compute_dtype
from ssm_megatron.ops.norm import reference as norm
from ssm_megatron.ops.norm.interface import NormOptions

_NO_LIMIT = (0.0, math.inf)


def causal_conv1d_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    shapes = Shapes("causal_conv1d_ref")
    shapes.check("x", x, "B C L")
    check_filter(shapes, weight, activation)
    shapes.check_optional("initial_states", initial_states, "B C W-1")
    stream = F.pad(x, (shapes["W-1"], 0)) if initial_states is None else torch.cat([initial_states, x], -1)
    y = F.conv1d(
        stream.to(weight.dtype), weight[:, None], None if bias is None else bias.to(weight), groups=shapes["C"]
    )
    y = (F.silu(y) if activation else y).to(x.dtype)
    if not return_final_states:
        return y
    final = stream[..., shapes["L"] :].to(x.dtype)
    return y, final if final_states_out is None else final_states_out.copy_(final)


def causal_conv1d_update_ref(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
) -> Tensor:
    outputs, capacity = [], conv_state.shape[2]
    for index, token in enumerate(x.reshape(*x.shape[:2], -1).split(1, -1)):
        # A ring's oldest input lies where the next is written.
        oldest = [0] * len(x) if cache_seqlens is None else (cache_seqlens + index).tolist()
        in_order = torch.stack([row.roll(-start, -1) for row, start in zip(conv_state, oldest, strict=True)])
        history = in_order[..., capacity - weight.shape[1] + 1 :]
        outputs.append(causal_conv1d_ref(token, weight, bias, history, activation=activation))
        newest = torch.cat([in_order[..., 1:], token], -1)
        if cache_seqlens is not None:
            newest = torch.stack([row.roll(start + 1, -1) for row, start in zip(newest, oldest, strict=True)])
        conv_state.copy_(newest)
    return torch.cat(outputs, -1).reshape(x.shape)


def causal_conv1d_varlen_states_ref(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    documents = x.tensor_split(cu_seqlens.tolist())[1:-1]
    return torch.stack([F.pad(document.T, (state_len - len(document), 0)) for document in documents])


def selective_scan_ref(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    B, C = checked_selections(Shapes("selective_scan_ref"), u, delta, A, B, C, z, delta_bias)
    steps = _steps(delta.mT, delta_bias, delta_softplus)
    y, last = _recurrence(u.mT, steps, A, B, C, D, None if z is None else z.mT)
    return (y.mT.contiguous(), last) if return_last_state else y.mT.contiguous()


def _steps(dt: Tensor, bias: Tensor | None, softplus: bool, limit: tuple[float, float] = _NO_LIMIT) -> Tensor:
    steps = dt.to(compute_dtype(dt)) + (0 if bias is None else bias)
    steps = F.softplus(steps) if softplus else steps
    return steps if tuple(limit) == _NO_LIMIT else steps.clamp(*limit)


def _recurrence(
    x: Tensor, steps: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None, state: Any = 0
) -> tuple[Tensor, Tensor]:
    """x, steps, z [B,L,C]. A [C,N]. B, C [B,L,G,N]. D [C]. Returns y and the last state [B,C,N]."""
    read, shared_by = [], len(A) // B.shape[2]
    for x_t, step, B_t, C_t in zip(
        *(values.unbind(1) for values in (x[..., None], steps[..., None], B, C)), strict=True
    ):
        state = torch.exp(step * A) * state + step * x_t * B_t.repeat_interleave(shared_by, 1)
        read.append((state * C_t.repeat_interleave(shared_by, 1)).sum(-1))
    y = torch.stack(read, 1)
    y = 2 * y.real if y.is_complex() else y
    y = y if D is None else y + D * x.to(y.dtype)
    return (y if z is None else y * F.silu(z.to(y.dtype))).to(x.dtype), state


def selective_state_update_ref(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
) -> Tensor:
    rows, size = len(state), state.shape[-1]
    token, steps = x.reshape(rows, 1, -1), _steps(dt, dt_bias, dt_softplus).reshape(rows, 1, -1)
    B, C = B.reshape(rows, 1, -1, size), C.reshape(rows, 1, -1, size)
    D, z = None if D is None else D.flatten(), None if z is None else z.reshape(rows, 1, -1)
    y, leaving = _recurrence(token, steps, A.reshape(-1, size), B, C, D, z, state.reshape(rows, -1, size).clone())
    state.copy_(leaving.reshape(state.shape))
    return y.reshape(x.shape if state.dim() == 3 else state.shape[:3])


def mamba_inner_ref(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
) -> Tensor:
    weights = conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight, out_proj_weight, out_proj_bias
    scanned = A, B, C, D, delta_bias, B_proj_bias, C_proj_bias, delta_softplus
    return compose(causal_conv1d_ref, selective_scan_ref, xz, *(weights + scanned))


def ssd_selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = _NO_LIMIT,
) -> Tensor:
    """Mamba-2's scan as Mamba-1's. dt, D and dt_bias may have a last axis of P, and A may be [HP,N]."""

    def by_channel(values: Tensor, dims_by_head: int) -> Tensor:
        return values.repeat_interleave(x.shape[3], -1) if values.dim() == dims_by_head else values.flatten(-2)

    steps = _steps(by_channel(dt, 3), None if dt_bias is None else by_channel(dt_bias, 1), dt_softplus, dt_limit)
    A = repeat(A, "h -> (h p) 1", p=x.shape[3]) if A.dim() == 1 else A
    D, z = None if D is None else by_channel(D, 1), None if z is None else z.flatten(2)
    return _recurrence(x.flatten(2), steps, A, B, C, D, z)[0].reshape(x.shape)


def ssd_chunk_scan_combined_ref(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int | None,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
) -> Tensor:
    return ssd_selective_scan(x, dt, A, B, C, D, z, dt_bias, dt_softplus)


def mamba_conv1d_scan_ref(
    xBC: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt: Tensor,
    A: Tensor,
    chunk_size: int | None,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = _NO_LIMIT,
    activation: str | None = "silu",
    headdim: int | None = None,
    ngroups: int = 1,
) -> Tensor:
    heads = dt.shape[2]
    inner = heads * _head_size(D, headdim) if z is None else z.shape[2]
    xBC = causal_conv1d_ref(xBC.mT, conv1d_weight, conv1d_bias, activation=activation).mT
    B, C = rearrange(xBC[..., inner:], "b l (part g n) -> part b l g n", part=2, g=ngroups)
    x, z = xBC[..., :inner].unflatten(2, (heads, -1)), None if z is None else z.unflatten(2, (heads, -1))
    return ssd_selective_scan(x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_limit).flatten(2)


def _head_size(D: Tensor | None, headdim: int | None) -> int:
    if D is not None and D.dim() == 2:
        return D.shape[1]
    if headdim is None:
        raise ValueError("headdim is needed unless D is [H, P]")
    return headdim


def mamba_split_conv1d_scan_ref(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int | None,
    dt_limit: tuple[float, float] = _NO_LIMIT,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
) -> Tensor:
    """As in the original, the norm spans all channels, where `mamba_split_conv1d_scan_combined` takes each group."""
    headdim = _head_size(D, headdim)
    z, xBC, dt = zxbcdt.split([len(D) * headdim, len(conv1d_weight), len(D)], -1)
    options = z if rmsnorm_weight is None else None, dt_bias, True, dt_limit, activation, headdim, ngroups
    y = mamba_conv1d_scan_ref(xBC, conv1d_weight, conv1d_bias, dt, A, chunk_size, D, *options)
    if rmsnorm_weight is not None:
        y = gated_rms_norm_ref(y, rmsnorm_weight, None, z, rmsnorm_eps, None, norm_before_gate)
    return y if outproj_weight is None else F.linear(y, outproj_weight, outproj_bias)


def gated_rms_norm_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    upcast: bool = True,
) -> Tensor:
    """Without `upcast`, a gate before the norm is applied in the type of x."""
    if z is not None and not norm_before_gate and not upcast:
        x, z = (x * F.silu(z)).to(x.dtype), None
    width = group_size or x.shape[-1]
    return norm.gated_rms_norm(x, weight, z, bias, NormOptions(eps, width, width, norm_before_gate, None))


def _after_adding(normalise: Callable[[Tensor, float], Tensor], name: str) -> Callable[..., Any]:
    def reference(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None = None,
        x1: Tensor | None = None,
        weight1: Tensor | None = None,
        bias1: Tensor | None = None,
        eps: float = 1e-6,
        dropout_p: float = 0.0,
        rowscale: Tensor | None = None,
        prenorm: bool = False,
        dropout_mask: Tensor | None = None,
        dropout_mask1: Tensor | None = None,
        upcast: bool = False,
    ) -> Any:
        """Without `upcast`, the sum and its norm are in the type of x."""
        given = (x, dropout_mask), (x1, dropout_mask1)
        masks = [draw_mask(values, dropout_p) if mask is None or not dropout_p else mask for values, mask in given]
        total = add_branches(x, x1, residual, rowscale, dropout_p, masks)
        total = total if upcast else total.to(x.dtype)
        pairs = [(weight, bias)] if weight1 is None else [(weight, bias), (weight1, bias1)]
        unit = normalise(total, eps)
        results = [(unit * scale + (0 if shift is None else shift)).to(x.dtype) for scale, shift in pairs]
        results += [total] * prenorm
        return results[0] if len(results) == 1 else tuple(results)

    reference.__name__ = reference.__qualname__ = name
    return reference


layer_norm_ref = _after_adding(lambda x, eps: F.layer_norm(x, x.shape[-1:], eps=eps), "layer_norm_ref")
rms_norm_ref = _after_adding(lambda x, eps: F.rms_norm(x, x.shape[-1:], eps=eps), "rms_norm_ref")
