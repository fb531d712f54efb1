"""Our norm, linear and attention with the interfaces of the stock modules that they stand in for."""

import copy
from typing import Any

from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from torch import Tensor, nn

from ssm_megatron.mcore.attention import CoreAttention
from ssm_megatron.mcore.norm import Norm, norm_parameters, normalize
from ssm_megatron.mcore.options import StackOptions
from ssm_megatron.mcore.replicated import ReplicatedLinear


class EmptyExtraState(nn.Module):
    """Transformer Engine's norms have an empty `_extra_state`, which they expect in a checkpoint."""

    def get_extra_state(self) -> None:
        return None

    def set_extra_state(self, state: Any) -> None:
        pass

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict({f"{prefix}_extra_state": None, **state_dict}, prefix, *arguments, **options)


class EngineNorm(EmptyExtraState, Norm):
    pass


class WholeLinear(EmptyExtraState, ReplicatedLinear):
    """Transformer Engine's linear in its `duplicated` mode."""

    def __init__(
        self, inputs: int, outputs: int, *, config: TransformerConfig, init_method: Any, bias: bool, **unread: Any
    ) -> None:
        own = copy.copy(config)
        own.init_method = init_method
        super().__init__(own, inputs, outputs, bias)


class NormColumnParallelLinear(ColumnParallelLinear):
    """It has the parameters of Transformer Engine's fused norm and linear, by name and in order."""

    def __init__(self, input_size: int, output_size: int, *, options: StackOptions, **arguments: Any) -> None:
        super().__init__(input_size, output_size, **arguments)
        self.options = options
        self.layer_norm_weight, self.layer_norm_bias = norm_parameters(self.config, input_size)
        for name in ("weight", "bias"):  # the distributed optimizer's default format follows the parameters' order
            self._parameters[name] = self._parameters.pop(name)

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        weight, bias, eps = self.layer_norm_weight, self.layer_norm_bias, self.config.layernorm_epsilon
        return super().forward(normalize(hidden, weight, bias, eps, self.config, self.options))


class LocalAttention(DotProductAttention):
    """Megatron's own attention, so that masks and windows keep their meaning. Ours serves the calls that it cannot:
    those that are packed, or split over context ranks."""

    def __new__(cls, *, config: TransformerConfig | None = None, **arguments: Any) -> Any:
        if config is not None and config.context_parallel_size > 1:
            return CoreAttention(config=config, **arguments)
        return super().__new__(cls)

    def __init__(self, *, options: StackOptions, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.arguments: dict[str, Any] = arguments | {"options": options}

    def forward(self, *tensors: Tensor, packed_seq_params: Any = None, **options: Any) -> Tensor:
        if packed_seq_params is None:
            return super().forward(*tensors, **options)
        packed = CoreAttention(**self.arguments).train(self.training)
        return packed(*tensors, packed_seq_params=packed_seq_params, **options)
