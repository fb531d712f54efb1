"""One layer of a `mamba_ssm` model: a mixer and perhaps an MLP, each behind a norm."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssm_megatron.dropins.attention import MHA
from ssm_megatron.dropins.inference import InferenceParams
from ssm_megatron.dropins.mamba import Mamba, Mamba2
from ssm_megatron.dropins.norm import Device
from ssm_megatron.dropins.residual_norm import RMSNorm, layer_norm_fn

_MIXERS = {"Mamba1": Mamba, "Mamba2": Mamba2}


class GatedMLP(nn.Module):
    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] = F.silu,
        bias: bool = False,
        multiple_of: int = 128,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        width = multiple_of * math.ceil((hidden_features or 8 * in_features // 3) / multiple_of)
        self.fc1 = nn.Linear(in_features, 2 * width, bias, device, dtype)
        self.activation = activation
        self.fc2 = nn.Linear(width, out_features or in_features, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.fc1(x).chunk(2, -1)
        return self.fc2(value * self.activation(gate))


def add_and_norm(norm: Any, branch: Tensor, residual: Tensor | None, fused: bool, in_fp32: bool) -> tuple[Tensor, ...]:
    """The norm of the sum, and the sum. If `fused`, the sum is not rounded on its way into the norm."""
    if fused:
        options = {"eps": norm.eps, "residual_in_fp32": in_fp32, "is_rms_norm": isinstance(norm, RMSNorm)}
        return layer_norm_fn(branch, norm.weight, norm.bias, residual, prenorm=True, **options)
    total = branch if residual is None else branch + residual
    return norm(total.to(norm.weight.dtype)), total.float() if in_fp32 else total


class Block(nn.Module):
    """Returns its last branch and the residual stream apart, for the next block to add."""

    def __init__(
        self,
        dim: int,
        mixer_cls: Callable[[int], Any],
        mlp_cls: Callable[[int], nn.Module],
        norm_cls: Callable[[int], nn.Module] = nn.LayerNorm,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
    ) -> None:
        super().__init__()
        self.fused_add_norm, self.residual_in_fp32 = fused_add_norm, residual_in_fp32
        self.norm, self.mixer = norm_cls(dim), mixer_cls(dim)
        self.mlp: nn.Module | None
        if mlp_cls is nn.Identity:
            self.mlp = None
        else:
            self.norm2, self.mlp = norm_cls(dim), mlp_cls(dim)
        if fused_add_norm and not isinstance(self.norm, nn.LayerNorm | RMSNorm):
            found = f"{type(self.norm).__module__}.{type(self.norm).__name__}"
            raise ValueError(f"Block: fused_add_norm takes nn.LayerNorm or the RMSNorm of layer_norm, not {found}")

    def forward(
        self,
        hidden_states: Tensor,
        residual: Tensor | None = None,
        inference_params: InferenceParams | None = None,
        **mixer_kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        hidden, stream = add_and_norm(self.norm, hidden_states, residual, self.fused_add_norm, self.residual_in_fp32)
        hidden = self.mixer(hidden, inference_params=inference_params, **mixer_kwargs)
        if self.mlp is None:
            return hidden, stream
        hidden, stream = add_and_norm(self.norm2, hidden, stream, self.fused_add_norm, self.residual_in_fp32)
        return self.mlp(hidden), stream

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> Any:
        return self.mixer.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)


def create_block(
    d_model: int,
    d_intermediate: int,
    ssm_cfg: Mapping[str, Any] | None = None,
    attn_layer_idx: Sequence[int] | None = None,
    attn_cfg: Mapping[str, Any] | None = None,
    norm_epsilon: float = 1e-5,
    rms_norm: bool = False,
    residual_in_fp32: bool = False,
    fused_add_norm: bool = False,
    layer_idx: int | None = None,
    device: Device = None,
    dtype: torch.dtype | None = None,
) -> Block:
    placed: dict[str, Any] = {"device": device, "dtype": dtype}
    options = dict(ssm_cfg or {})
    if (name := options.pop("layer", "Mamba1")) not in _MIXERS:
        raise ValueError(f"ssm_cfg's layer must be {' or '.join(_MIXERS)}, not {name!r}")
    kind: Any = _MIXERS[name]
    if layer_idx in (attn_layer_idx or ()):
        kind, options = MHA, dict(attn_cfg or {})
    block = Block(
        d_model,
        partial(kind, layer_idx=layer_idx, **options, **placed),
        partial(GatedMLP, hidden_features=d_intermediate, **placed) if d_intermediate else nn.Identity,
        partial(RMSNorm if rms_norm else nn.LayerNorm, eps=norm_epsilon, **placed),
        fused_add_norm,
        residual_in_fp32,
    )
    vars(block)["layer_idx"] = layer_idx
    return block
