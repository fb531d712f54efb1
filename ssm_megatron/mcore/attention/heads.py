"""Megatron's self-attention, with the biases, gate and QK norms of published models."""

import dataclasses
from typing import Any

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ssm_megatron import ops
from ssm_megatron.mcore.attention.core import refuse
from ssm_megatron.mcore.norm import gain_of, norm_parameters
from ssm_megatron.mcore.options import StackOptions
from ssm_megatron.mixers.attention.settings import AttentionConfig
from ssm_megatron.parallel.tensor import share_out


class Attention(SelfAttention):
    """Megatron cannot give the output projection a bias without giving one to queries, keys and values."""

    def __init__(
        self, config: TransformerConfig, submodules: Any, settings: AttentionConfig, options: StackOptions, **rest: Any
    ) -> None:
        row = submodules.linear_proj

        class WithOwnBias(row):  # type: ignore[misc, valid-type]
            def __init__(self, *sizes: int, **arguments: Any) -> None:
                super().__init__(*sizes, **(arguments | {"bias": settings.out_bias}))

        # Megatron would sum the norms' gradients again.
        refuse({"qk_layernorm beside qk_norm": config.qk_layernorm and settings.qk_norm is not None})
        super().__init__(config, dataclasses.replace(submodules, linear_proj=WithOwnBias), **rest)
        if settings.qk_norm is not None:
            counts = (
                (config.num_attention_heads, config.num_query_groups) if settings.qk_norm == "all_heads" else (1, 1)
            )
            self.q_layernorm, self.k_layernorm = (HeadNorm(config, count, self.tp_group, options) for count in counts)

    def get_query_key_value_tensors(self, *arguments: Any, **options: Any) -> Any:
        """Where ranks share a key-value head, older versions leave each rank the gates of all that head's queries."""
        tensors = super().get_query_key_value_tensors(*arguments, **options)
        if not self.config.attention_output_gate:
            return tensors
        query, key, value, gate = tensors
        span = gate.shape[2] // query.shape[2]
        return query, key, value, gate if span == 1 else gate.chunk(span, 2)[self.tp_group.rank() % span]

    def _apply_output_gate(self, output: Tensor, gate: Tensor) -> Tensor:
        """Megatron's is always compiled."""
        return (output * gate.reshape(output.shape).float().sigmoid()).to(output.dtype)


class HeadNorm(nn.Module):
    """An RMS norm of each of queries or keys [...,heads,P], or if `heads` is above 1 of the model's so many together.

    Every rank holds the whole weight, so it needs no sharding where ranks share a key. Such a key counts once for
    each of its ranks, as all others do, which leaves the mean square as it is.
    """

    def __init__(self, config: TransformerConfig, heads: int, group: ProcessGroup, options: StackOptions) -> None:
        super().__init__()
        self.config, self.heads, self.group, self.backend = config, heads, group, options.backend
        self.weight, _ = norm_parameters(config, heads * config.kv_channels)
        vars(self.weight)["sequence_parallel"] = False  # `share_out` has summed its gradient

    def forward(self, x: Tensor) -> Tensor:
        gain, rows, spanned = share_out(gain_of(self.weight, self.config), self.group), x, None
        if self.heads > 1:
            first = self.group.rank() * self.heads // self.group.size()
            rows, spanned = x.flatten(-2), self.group
            gain = gain.narrow(0, first * x.shape[-1], rows.shape[-1])
        eps = self.config.layernorm_epsilon
        return ops.gated_rms_norm(rows, gain, eps=eps, tp_group=spanned, backend=self.backend).to(x.dtype).view(x.shape)
