"""`mamba_inner_fn`: a Mamba-1 mixer after its input projection."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ssm_megatron import ops
from ssm_megatron.dropins.conv import causal_conv1d_fn
from ssm_megatron.dropins.selective import selective_scan_fn
from ssm_megatron.ops.arguments import Shapes


def mamba_inner_fn(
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
    checkpoint_lvl: int = 1,
    b_rms_weight: Tensor | None = None,
    c_rms_weight: Tensor | None = None,
    dt_rms_weight: Tensor | None = None,
    b_c_dt_rms_eps: float = 1e-6,
) -> Tensor:
    """xz [B,2C,L]. conv1d_weight [C,1,W]. Returns [B,L,output].

    A B or C that is None is projected from the convolved x. The `rms` weights normalise those projections, and delta
    after its own. Either `checkpoint_lvl` keeps the convolved x and delta for backward.
    """
    if checkpoint_lvl not in (0, 1):
        raise ValueError(f"mamba_inner_fn: checkpoint_lvl must be 0 or 1, not {checkpoint_lvl!r}")
    weights = conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight, out_proj_weight, out_proj_bias
    scanned = A, B, C, D, delta_bias, B_proj_bias, C_proj_bias, delta_softplus
    norms = b_rms_weight, c_rms_weight, dt_rms_weight, b_c_dt_rms_eps
    return compose(causal_conv1d_fn, selective_scan_fn, xz, *(weights + scanned + norms))


def compose(
    convolve: Callable[..., Any],
    scan: Callable[..., Any],
    xz: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    x_proj: Tensor,
    delta_proj: Tensor,
    out_proj: Tensor,
    out_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None,
    C: Tensor | None,
    D: Tensor | None,
    delta_bias: Tensor | None,
    B_bias: Tensor | None,
    C_bias: Tensor | None,
    delta_softplus: bool,
    B_norm: Tensor | None = None,
    C_norm: Tensor | None = None,
    delta_norm: Tensor | None = None,
    eps: float = 1e-6,
) -> Tensor:
    """The mixer, from a convolution and a scan with the signatures of the drop-ins."""
    shapes = Shapes("mamba_inner_fn")
    shapes.check("conv1d_weight", conv_weight, "C 1 W")
    shapes.sizes["2C"] = 2 * shapes["C"]
    shapes.check("xz", xz, "B 2C L")
    rank, parts = delta_proj.shape[1], 2 if A.is_complex() else 1
    size = parts * A.shape[1]
    if len(x_proj) < (needed := rank + size * ((B is None) + (C is None))):
        raise shapes.error(f"x_proj_weight must have {needed} rows for delta, B and C, not {len(x_proj)}")

    def normalised(values: Tensor, weight: Tensor | None) -> Tensor:
        return values if weight is None else ops.gated_rms_norm(values, weight, eps=eps)

    def selection(given: Tensor | None, projected: Tensor, bias: Tensor | None, norm: Tensor | None) -> Tensor:
        if given is None:
            projected = normalised(projected if bias is None else projected + bias.to(projected.dtype), norm)
            return rearrange(projected, "b l (n part) -> b n (l part)", part=parts)
        if bias is not None or norm is not None:
            raise shapes.error("a B or C that is given takes no proj_bias or rms_weight")
        return given

    x, z = xz.chunk(2, 1)
    x = convolve(x, conv_weight[:, 0], conv_bias, activation="silu")
    selected = F.linear(x.mT, x_proj)
    delta = normalised(F.linear(selected[..., :rank], delta_proj), delta_norm)
    B = selection(B, selected[..., rank : rank + size], B_bias, B_norm)
    C = selection(C, selected[..., -size:], C_bias, C_norm)
    y = scan(x, delta.mT, A, B, C, D, z, delta_bias, delta_softplus)
    # transformers passes this bias in float32, whatever the weight's type.
    return F.linear(y.mT, out_proj, None if out_bias is None else out_bias.to(out_proj.dtype))
