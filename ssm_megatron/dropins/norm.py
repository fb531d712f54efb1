"""The gated norms of `mamba_ssm`. Unlike `ops.gated_rms_norm`, they gate last by default."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssm_megatron import ops
from ssm_megatron.ops.backends.interface import compute_dtype

Device = torch.device | str | int | None


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """x, z [...,C]. weight, bias [C]."""
    return ops.gated_rms_norm(
        x, weight, z, bias=bias, eps=eps, group_size=group_size, norm_before_gate=norm_before_gate
    )


def layernorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = False,
) -> Tensor:
    """`rmsnorm_fn`, but each group first loses its mean."""
    if is_rms_norm:
        return rmsnorm_fn(x, weight, bias, z, eps, group_size, norm_before_gate)
    if group_size is not None and (group_size < 1 or x.shape[-1] % group_size):
        raise ValueError(f"layernorm_fn: group_size={group_size} must divide the {x.shape[-1]} channels")
    wide = x.to(compute_dtype(x))
    if z is not None and not norm_before_gate:
        wide, z = wide * F.silu(z.to(wide.dtype)), None
    groups = wide.unflatten(-1, (-1, group_size or x.shape[-1]))
    centred = (groups - groups.mean(-1, keepdim=True)).flatten(-2)
    return rmsnorm_fn(centred, weight, bias, z, eps, group_size).to(x.dtype)


class _GatedNorm(nn.Module):
    is_rms_norm: bool
    bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.group_size, self.norm_before_gate = eps, group_size, norm_before_gate
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None if self.is_rms_norm else nn.Parameter(torch.zeros_like(self.weight)))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        options = self.eps, self.group_size, self.norm_before_gate, self.is_rms_norm
        return layernorm_fn(x, self.weight, self.bias, z, *options)


class RMSNorm(_GatedNorm):
    is_rms_norm = True


class LayerNorm(_GatedNorm):
    is_rms_norm = False
