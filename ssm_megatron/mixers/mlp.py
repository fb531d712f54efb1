"""MLP layers, which `ssm_megatron.mcore` builds from Megatron's modules."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from ssm_megatron.mixers.kind import LayerKind
from ssm_megatron.mixers.settings import (
    Checked,
    MultiplyAdds,
    NormPosition,
    PositiveFloat,
    PositiveInt,
    check_in_turn,
    in_turn,
    undivided,
)

Activation = Literal["swiglu", "geglu", "bilinear", "gelu", "relu2"]
GATED = ("swiglu", "geglu", "bilinear")
FUSED = ("swiglu", "relu2")  # Megatron's fused GELUs are the tanh approximation, which is another model


def matrix_count(activation: Activation) -> int:
    return 3 if activation in GATED else 2


@dataclass(frozen=True, kw_only=True)
class MlpConfig(Checked):
    """The settings of an MLP layer, which are also the recipe keys under `model.mlp`."""

    size: PositiveInt | None = None
    """Inner channels; by default 4 x the hidden size."""
    activation: Activation = "swiglu"
    """`bilinear` is a gate with no activation."""
    first_activation: Activation | None = None
    """The activation of the model's first MLP; by default `activation`."""
    bias: bool = False
    """Whether the projections have biases."""
    gate_multiplier: PositiveFloat = 1.0
    """Scales the gate before its activation, which must be a gated one."""
    output_multiplier: PositiveFloat = 1.0
    """Scales the last projection's output, with its bias."""
    norm_position: NormPosition | tuple[NormPosition, ...] = "before"
    """`after` norms the layer's output in place of its input, as OLMo does. A model's MLPs take the entries of a list
    in turn."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_in_turn("norm_position", self.norm_position, NormPosition)
        if self.gate_multiplier != 1 and not {self.activation, self.first_activation} <= {*GATED, None}:
            raise ValueError(f"gate_multiplier needs an activation with a gate: {', '.join(GATED)}")

    def for_layer(self, index: int) -> "MlpConfig":
        """The settings of a model's `index`-th MLP."""
        activation = (index == 0 and self.first_activation) or self.activation
        return replace(
            self, activation=activation, first_activation=None, norm_position=in_turn(self.norm_position, index)
        )

    def check(self, hidden_size: int) -> None:
        """Any hidden size fits."""

    def tensor_parallel_obstacle(self, hidden_size: int, ranks: int) -> str | None:
        return undivided("the MLP", ranks, {"channels": self.size or 4 * hidden_size})

    def multiply_adds(self, hidden_size: int, length: int) -> MultiplyAdds:
        return MultiplyAdds(matrix_count(self.activation) * hidden_size * (self.size or 4 * hidden_size))

    def resolved(self, hidden_size: int) -> dict[str, Any]:
        first_activation = self.first_activation or self.activation
        return asdict(self) | {"size": self.size or 4 * hidden_size, "first_activation": first_activation}


KIND = LayerKind(name="mlp", settings=MlpConfig, letter="-", description="The MLP layers.", is_feed_forward=True)
