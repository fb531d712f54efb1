"""`MHA`, the attention layer of the hybrid models of `mamba_ssm`."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ssm_megatron.dropins.inference import InferenceParams, states_of
from ssm_megatron.dropins.mamba import convolve, depthwise
from ssm_megatron.dropins.norm import Device
from ssm_megatron.mixers.attention.rope import rotate
from ssm_megatron.mixers.attention.settings import AttentionConfig


class MHA(nn.Module):
    """Its states are the keys and values [B,max_seqlen,2,G,P], and the convolution's or None."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_heads_kv: int | None = None,
        head_dim: int | None = None,
        mlp_dim: int = 0,
        qkv_proj_bias: bool = True,
        out_proj_bias: bool = True,
        softmax_scale: float | None = None,
        causal: bool = False,
        layer_idx: int | None = None,
        d_conv: int = 0,
        rotary_emb_dim: int = 0,
        rotary_emb_base: float = 10000.0,
        rotary_emb_interleaved: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        settings = AttentionConfig(heads=num_heads, kv_heads=num_heads_kv, head_dim=head_dim)
        settings.check(embed_dim)
        self.num_heads, self.num_heads_kv, self.head_dim = settings.sizes(embed_dim)
        if rotary_emb_dim % 2 or not 0 <= rotary_emb_dim <= self.head_dim:
            raise ValueError(f"MHA: rotary_emb_dim={rotary_emb_dim} must be even, and at most head_dim={self.head_dim}")
        self.rope = AttentionConfig(rope_fraction=rotary_emb_dim / self.head_dim, rope_base=rotary_emb_base)
        self.rotary_emb_dim, self.rotary_emb_interleaved = rotary_emb_dim, rotary_emb_interleaved
        self.embed_dim, self.mlp_dim, self.d_conv = embed_dim, 256 * math.ceil(mlp_dim / 256), d_conv
        self.softmax_scale, self.causal, self.layer_idx = softmax_scale, causal, layer_idx

        placed: dict[str, Any] = {"device": device, "dtype": dtype}
        rows = (num_heads + 2 * self.num_heads_kv) * self.head_dim
        self.in_proj = nn.Linear(embed_dim, rows + self.mlp_dim, qkv_proj_bias, **placed)
        if d_conv:
            self.conv1d = depthwise(rows, d_conv, True, **placed)
        self.out_proj = nn.Linear(num_heads * self.head_dim + self.mlp_dim // 2, embed_dim, out_proj_bias, **placed)

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor | None]:
        like = self.out_proj.weight
        history = like.new_zeros(batch_size, max_seqlen, 2, self.num_heads_kv, self.head_dim, dtype=dtype)
        if not self.d_conv:
            return history, None
        return history, like.new_zeros(batch_size, self.d_conv, self.conv1d.in_channels, dtype=dtype).mT

    def forward(self, x: Tensor, inference_params: InferenceParams | None = None) -> Tensor:
        (rows, length, _), params = x.shape, inference_params
        history, conv_state = (None, None) if params is None else states_of(self, params, rows)
        offset = 0 if params is None else params.seqlen_offset
        lengths = params.lengths_per_sample if params is not None and offset else None
        positions = torch.arange(length, device=x.device).expand(rows, -1)
        positions = positions + (offset if lengths is None else lengths[:rows, None])

        projected = self.in_proj(x)
        qkv, mlp = projected.split([projected.shape[2] - self.mlp_dim, self.mlp_dim], 2)
        if self.d_conv:
            qkv = convolve(self.conv1d, qkv, None, conv_state, offset > 0)
        heads = [self.num_heads, self.num_heads_kv, self.num_heads_kv]
        query, key, value = qkv.unflatten(2, (-1, self.head_dim)).split(heads, 2)
        query, key = self._rotated(query, positions), self._rotated(key, positions)

        visible = None
        if history is not None:
            if offset + length > history.shape[1]:
                raise ValueError(f"MHA: {offset + length} tokens do not fit in max_seqlen={history.shape[1]}")
            new, places = torch.stack([key, value], 2), (torch.arange(rows, device=x.device)[:, None], positions)
            history[places] = new.detach().to(history.dtype)
            if offset:  # with `lengths`, no shape depends on the offset, so a CUDA graph can replay this
                seen = history[:, : offset + length if lengths is None else None].to(query.dtype)
                key, value = (seen.index_put(places, new) if new.requires_grad else seen).unbind(2)
                last = positions if self.causal else positions[:, -1:]
                visible = torch.arange(key.shape[1], device=x.device) <= last[:, None, :, None]
        y = F.scaled_dot_product_attention(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            attn_mask=visible,
            is_causal=self.causal and visible is None,
            scale=self.softmax_scale,
            enable_gqa=self.num_heads != self.num_heads_kv,
        )
        y = y.transpose(1, 2).flatten(2)
        if self.mlp_dim:
            up, gate = mlp.chunk(2, 2)
            y = torch.cat([y, up * F.silu(gate)], 2)
        return self.out_proj(y)

    def _rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        if size := self.rotary_emb_dim * self.rotary_emb_interleaved:  # queries and keys move alike, so scores do not
            x = torch.cat([rearrange(x[..., :size], "... (pair part) -> ... (part pair)", part=2), x[..., size:]], -1)
        return rotate(x.flatten(0, 1)[None], self.rope, positions.flatten()).reshape(x.shape)
