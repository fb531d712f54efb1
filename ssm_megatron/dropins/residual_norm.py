"""The norms of `mamba_ssm` that first add their input to the residual stream."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssm_megatron import ops
from ssm_megatron.dropins.norm import Device
from ssm_megatron.ops.backends.interface import compute_dtype


def layer_norm_fn(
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
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """Normalises `dropout(x * rowscale) + dropout(x1) + residual`, summed in at least float32.

    Returns y, followed by those that are asked for: y under `weight1`, the sum, and both masks of kept elements.
    The sum has the type of `residual`. Without one it has that of x, or float32 with `residual_in_fp32`.
    """
    if not 0 <= dropout_p < 1:
        raise ValueError(f"layer_norm_fn: dropout_p must be at least 0 and below 1, not {dropout_p}")
    if bias1 is not None and weight1 is None:
        raise ValueError("layer_norm_fn: bias1 needs weight1")
    masks = [draw_mask(values, dropout_p) for values in (x, x1)]
    total = add_branches(x, x1, residual, rowscale, dropout_p, masks)
    pairs = [(weight, bias)] if weight1 is None else [(weight, bias), (weight1, bias1)]
    results: list[Tensor | None] = [_normalise(total, *pair, eps, is_rms_norm).to(x.dtype) for pair in pairs]
    if prenorm:
        first_dtype = torch.float32 if residual_in_fp32 else x.dtype
        results.append(total.to(first_dtype if residual is None else residual.dtype))
    if return_dropout_mask:
        results += masks
    return results[0] if len(results) == 1 else tuple(results)


def draw_mask(values: Tensor | None, dropout_p: float) -> Tensor | None:
    return torch.rand_like(values, dtype=torch.float32) >= dropout_p if values is not None and dropout_p else None


def add_branches(
    x: Tensor,
    x1: Tensor | None,
    residual: Tensor | None,
    rowscale: Tensor | None,
    dropout_p: float,
    masks: list[Tensor | None],
) -> Tensor:
    for name, other in (("x1", x1), ("residual", residual)):
        if other is not None and (not isinstance(other, Tensor) or other.shape != x.shape):
            found = list(other.shape) if isinstance(other, Tensor) else other
            raise ValueError(f"layer_norm_fn: {name} must have the shape of x, {list(x.shape)}, not {found}")
    if x1 is not None and rowscale is not None:
        raise ValueError("layer_norm_fn: give x1 or rowscale, not both")

    def dropped(values: Tensor, mask: Tensor | None) -> Tensor:
        values = values.to(compute_dtype(x, x1, residual))
        return values if mask is None else values.where(mask, 0) / (1 - dropout_p)

    total = dropped(x, masks[0])
    if rowscale is not None:
        total = total * rowscale.reshape(*x.shape[:-1], 1)
    if x1 is not None:
        total = total + dropped(x1, masks[1])
    return total if residual is None else total + residual


def _normalise(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, is_rms_norm: bool) -> Tensor:
    if is_rms_norm:
        return ops.gated_rms_norm(x, weight, bias=bias, eps=eps)
    return F.layer_norm(x, x.shape[-1:], weight.to(x.dtype), None if bias is None else bias.to(x.dtype), eps)


def rms_norm_fn(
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
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    options = eps, dropout_p, rowscale, prenorm, residual_in_fp32, True, return_dropout_mask
    return layer_norm_fn(x, weight, bias, residual, x1, weight1, bias1, *options)


def layer_norm_linear_fn(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    options: dict[str, Any] = {"eps": eps, "residual_in_fp32": residual_in_fp32, "is_rms_norm": is_rms_norm}
    y, total = layer_norm_fn(x, norm_weight, norm_bias, residual, prenorm=True, **options)
    y = F.linear(y, linear_weight.to(y.dtype), None if linear_bias is None else linear_bias.to(y.dtype))
    return (y, total) if prenorm else y


class RMSNorm(nn.Module):
    bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.drop = eps, nn.Dropout(dropout_p) if dropout_p else None
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        options: dict[str, Any] = {"eps": self.eps, "prenorm": prenorm, "residual_in_fp32": residual_in_fp32}
        dropout_p = self.drop.p if self.training and self.drop is not None else 0.0
        return rms_norm_fn(x, self.weight, self.bias, residual, dropout_p=dropout_p, **options)
