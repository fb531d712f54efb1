"""Which of a model's parameters are Muon's, and the parts of each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.moe.router import Router
from torch import Tensor, nn

from ssm_megatron.mcore.attention.heads import Attention
from ssm_megatron.mcore.attention.latent import LatentAttention
from ssm_megatron.mcore.replicated import ReplicatedLinear
from ssm_megatron.mixers.base import Mixer


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weight. Its *whole* is the tensor-parallel ranks' shares, joined in rank order."""

    shape: tuple[int, ...]  # of one rank's share
    split_dim: int | None  # None: every tensor-parallel rank holds the whole
    pattern: tuple[int, ...] = ()  # the sizes of its parts, which repeat in turn until the whole ends
    pattern_dim: int = 0

    def parts(self, whole: Tensor) -> tuple[Tensor, ...]:
        """Views [repeats,size,other axis], in which the first two axes are a part's rows or columns."""
        pattern = self.pattern or (whole.shape[self.pattern_dim],)
        return whole.movedim(self.pattern_dim, 0).unflatten(0, (-1, sum(pattern))).split(list(pattern), 1)


def matrices_of(model: nn.Module) -> dict[Tensor, Matrix]:
    """The weights of all linear layers but the output layer. The model's sharded state tells how they are split."""
    stored = {id(shard.data): shard for shard in nested_values(model.sharded_state_dict())}  # type: ignore[operator]
    matrices: dict[Tensor, Matrix] = {
        weight: _as_stored(stored[id(weight)])
        for module in model.modules()
        if _is_linear(module) and module is not getattr(model, "output_layer", None)
        for weight in module.parameters(recurse=False)
        if weight.dim() == 2 and not getattr(weight, "_no_weight_decay", False)
    }
    for weight, pattern in (found for module in model.modules() for found in _parts_stored_as_one(module)):
        if weight in matrices:
            matrices[weight] = replace(matrices[weight], pattern=pattern, pattern_dim=0)
    return matrices


def _is_linear(module: nn.Module) -> bool:
    """torch's and Transformer Engine's linears, its grouped ones too, have `in_features`."""
    kinds = ColumnParallelLinear, RowParallelLinear, ReplicatedLinear, Router
    return isinstance(module, kinds) or hasattr(module, "in_features")


def _as_stored(shard: Any) -> Matrix:
    """A mixer's fused projection and a gated MLP's are stored part by part."""
    shape, parts = tuple(shard.data.shape), shard.build() if isinstance(shard, ShardedTensorFactory) else [shard]
    first = parts[0].local_shape
    split_dim = _differing_dim(first, parts[0].global_shape[-2:])
    if (dim := _differing_dim(first, shape)) is None:
        return Matrix(shape, split_dim)
    return Matrix(shape, split_dim, tuple(part.local_shape[dim] for part in parts), dim)


def _differing_dim(shape: tuple[int, ...], other: tuple[int, ...]) -> int | None:
    return next((dim for dim in range(2) if shape[dim] != other[dim]), None)


def _parts_stored_as_one(module: Any) -> Iterator[tuple[Tensor, tuple[int, ...]]]:
    if isinstance(module, Attention):
        config = module.config
        queries = [config.num_attention_heads // config.num_query_groups] * (2 if config.attention_output_gate else 1)
        yield module.linear_qkv.weight, tuple(heads * config.kv_channels for heads in (*queries, 1, 1))
    elif isinstance(module, LatentAttention):
        yield module.linear_kv_down_proj.weight, tuple(filter(None, module.entry_parts))
        yield module.linear_kv_up_proj.get_parameter("weight"), tuple(filter(None, module.head_parts))
    elif isinstance(module, Mixer):
        yield from ((module.get_parameter(key), spec.rows) for key, spec in module.specs.items() if spec.rows)
