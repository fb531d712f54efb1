"""The language model of `mamba_ssm`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ssm_megatron.dropins import pretrained
from ssm_megatron.dropins.blocks import add_and_norm, create_block
from ssm_megatron.dropins.generation import GenerationMixin
from ssm_megatron.dropins.inference import InferenceParams
from ssm_megatron.dropins.norm import Device
from ssm_megatron.dropins.residual_norm import RMSNorm


@dataclass
class MambaConfig:
    d_model: int = 2560
    d_intermediate: int = 0
    n_layer: int = 64
    vocab_size: int = 50277
    ssm_cfg: dict[str, Any] = field(default_factory=dict)
    attn_layer_idx: list[int] = field(default_factory=list)
    attn_cfg: dict[str, Any] = field(default_factory=dict)
    rms_norm: bool = True
    residual_in_fp32: bool = True
    fused_add_norm: bool = True
    pad_vocab_size_multiple: int = 8
    tie_embeddings: bool = True


class CausalLMOutput(NamedTuple):
    logits: Tensor


@torch.no_grad()
def _init_weights(
    module: nn.Module,
    n_layer: int,
    initializer_range: float = 0.02,
    rescale_prenorm_residual: bool = True,
    n_residuals_per_layer: int = 1,
) -> None:
    """For `Module.apply`. Projections into the residual stream shrink with the root of their number."""
    if isinstance(module, nn.Embedding):
        module.weight.normal_(0, initializer_range)
    if isinstance(module, nn.Linear) and module.bias is not None and not getattr(module.bias, "_no_reinit", False):
        module.bias.zero_()
    for name, weight in module.named_parameters():
        if rescale_prenorm_residual and name in ("out_proj.weight", "fc2.weight"):
            bound = (weight[0].numel() * n_layer * n_residuals_per_layer) ** -0.5
            weight.uniform_(-bound, bound)


class MixerModel(nn.Module):
    def __init__(
        self,
        d_model: int,
        n_layer: int,
        d_intermediate: int,
        vocab_size: int,
        ssm_cfg: Mapping[str, Any] | None = None,
        attn_layer_idx: Sequence[int] | None = None,
        attn_cfg: Mapping[str, Any] | None = None,
        norm_epsilon: float = 1e-5,
        rms_norm: bool = False,
        initializer_cfg: Mapping[str, Any] | None = None,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.fused_add_norm, self.residual_in_fp32 = fused_add_norm, residual_in_fp32
        self.embedding = nn.Embedding(vocab_size, d_model, device=device, dtype=dtype)
        mixers, norms = (ssm_cfg, attn_layer_idx, attn_cfg), (norm_epsilon, rms_norm, residual_in_fp32, fused_add_norm)
        self.layers: Any = nn.ModuleList(
            create_block(d_model, d_intermediate, *(mixers + norms), index, device, dtype) for index in range(n_layer)
        )
        self.norm_f = (RMSNorm if rms_norm else nn.LayerNorm)(d_model, norm_epsilon, device=device, dtype=dtype)
        branches = 2 if d_intermediate else 1
        self.apply(partial(_init_weights, n_layer=n_layer, n_residuals_per_layer=branches, **initializer_cfg or {}))

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> dict[int, Any]:
        states = (layer.allocate_inference_cache(batch_size, max_seqlen, dtype, **kwargs) for layer in self.layers)
        return dict(enumerate(states))

    def forward(
        self, input_ids: Tensor, inference_params: InferenceParams | None = None, **mixer_kwargs: Any
    ) -> Tensor:
        hidden, residual = self.embedding(input_ids), None
        for layer in self.layers:
            hidden, residual = layer(hidden, residual, inference_params=inference_params, **mixer_kwargs)
        return add_and_norm(self.norm_f, hidden, residual, self.fused_add_norm, self.residual_in_fp32)[0]


class MambaLMHeadModel(nn.Module, GenerationMixin):
    def __init__(
        self,
        config: MambaConfig,
        initializer_cfg: Mapping[str, Any] | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        settings = {key.name: getattr(config, key.name) for key in fields(MambaConfig)}
        multiple, _ = settings.pop("pad_vocab_size_multiple"), settings.pop("tie_embeddings")
        settings["vocab_size"] = rows = multiple * math.ceil(config.vocab_size / multiple)
        self.backbone = MixerModel(**settings, initializer_cfg=initializer_cfg, device=device, dtype=dtype)
        self.lm_head = nn.Linear(config.d_model, rows, False, device, dtype)
        # Like the original, this draws the backbone again, and now counts one branch to a layer even with an MLP.
        self.apply(partial(_init_weights, n_layer=config.n_layer, **initializer_cfg or {}))
        self.tie_weights()

    def tie_weights(self) -> None:
        if self.config.tie_embeddings:
            self.lm_head.weight = self.backbone.embedding.weight

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> dict[int, Any]:
        return self.backbone.allocate_inference_cache(batch_size, max_seqlen, dtype, **kwargs)

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        inference_params: InferenceParams | None = None,
        num_last_tokens: int = 0,
        **mixer_kwargs: Any,
    ) -> CausalLMOutput:
        """As in the original, no layer reads `position_ids`. A `num_last_tokens` of 0 scores every token."""
        hidden = self.backbone(input_ids, inference_params=inference_params, **mixer_kwargs)
        return CausalLMOutput(self.lm_head(hidden[:, -max(num_last_tokens, 0) :]))

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name: pretrained.Name,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> Self:
        settings = pretrained.load_config_hf(pretrained_model_name)
        if unknown := sorted(settings.keys() - {key.name for key in fields(MambaConfig)}):
            raise ValueError(f"{pretrained_model_name} is not in mamba_ssm's format: it sets {', '.join(unknown)}")
        model = cls(MambaConfig(**settings), device=device, dtype=dtype, **kwargs)
        model.load_state_dict(pretrained.load_state_dict_hf(pretrained_model_name))
        return model

    def save_pretrained(self, save_directory: pretrained.Name) -> None:
        pretrained.save(Path(save_directory), vars(self.config), self.state_dict())
