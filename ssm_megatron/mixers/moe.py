"""Mixture-of-experts layers, which `ssm_megatron.mcore` builds from Megatron's modules."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

from ssm_megatron.mixers.kind import LayerKind
from ssm_megatron.mixers.mlp import Activation, matrix_count
from ssm_megatron.mixers.settings import Checked, MultiplyAdds, PositiveFloat, PositiveInt, undivided


@dataclass(frozen=True, kw_only=True)
class MoeConfig(Checked):
    """The settings of a mixture-of-experts layer, which are also the recipe keys under `model.moe`."""

    experts: PositiveInt = 8
    """How many there are. Every rank holds a share of all experts."""
    top_k: PositiveInt = 2
    """Experts that each token chooses."""
    size: PositiveInt | None = None
    """Inner channels of each expert; by default 4 x the hidden size."""
    activation: Activation = "swiglu"
    """`bilinear` is a gate with no activation."""
    aux_loss_weight: float = 0.01
    """The weight of Megatron's balancing loss, which each layer takes over each micro-batch, without padding. It is not
    in the reported loss."""
    scores: Literal["softmax", "sigmoid"] = "softmax"
    """With `sigmoid`, each expert has a bias that is added to its score for the choice alone. It starts at zero or
    comes from a checkpoint."""
    bias_update_rate: float = 0.0
    """After each step, this is added to the bias of every expert that got fewer of the step's tokens than the mean, and
    taken from those that got more. It needs `sigmoid` scores. Megatron's usual rate is 0.001."""
    renormalize: bool | None = None
    """Divide the chosen scores by their sum; by default if `top_k` > 1."""
    routed_multiplier: PositiveFloat = 1.0
    """Scales the chosen experts' weights."""
    groups: PositiveInt = 1
    """Groups of neighbouring experts. A group counts for the sum of its two best scores."""
    top_groups: PositiveInt = 1
    """A token chooses only within this many of its best groups."""
    shared_size: PositiveInt | None = None
    """Inner channels of one more expert, which serves every token with weight 1."""
    shared_bias: bool = False
    """Whether the shared expert has biases."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_k > self.experts:
            raise ValueError(f"top_k={self.top_k} exceeds experts={self.experts}")
        if not self.aux_loss_weight >= 0:
            raise ValueError(f"aux_loss_weight must not be negative, but is {self.aux_loss_weight}")
        if not 0 <= self.bias_update_rate < math.inf:
            raise ValueError(f"bias_update_rate must be finite and not negative, but is {self.bias_update_rate}")
        if self.bias_update_rate and self.scores != "sigmoid":
            raise ValueError("bias_update_rate needs scores=sigmoid, since only those have a bias")
        if self.groups > 1 and (self.experts % self.groups or self.experts == self.groups):
            raise ValueError(f"groups={self.groups} must divide the {self.experts} experts, and leave two to a group")
        if self.top_groups > self.groups or self.top_groups * self.experts // self.groups < self.top_k:
            raise ValueError(f"top_groups={self.top_groups} must be at most groups, and hold top_k experts")
        if self.shared_bias and self.shared_size is None:
            raise ValueError("shared_bias needs a shared expert; set shared_size")

    @property
    def renormalizes(self) -> bool:
        """A single renormalised score is always 1, and gives the router no gradient."""
        return self.top_k > 1 if self.renormalize is None else self.renormalize

    def check(self, hidden_size: int) -> None:
        """Any hidden size fits."""

    def tensor_parallel_obstacle(self, hidden_size: int, ranks: int) -> str | None:
        sizes = {"channels": self.size or 4 * hidden_size, "shared channels": self.shared_size or 0}
        return undivided("an expert", ranks, sizes)

    def multiply_adds(self, hidden_size: int, length: int) -> MultiplyAdds:
        active = self.top_k * (self.size or 4 * hidden_size) + (self.shared_size or 0)
        return MultiplyAdds(hidden_size * (self.experts + matrix_count(self.activation) * active))

    def resolved(self, hidden_size: int) -> dict[str, Any]:
        return asdict(self) | {"size": self.size or 4 * hidden_size, "renormalize": self.renormalizes}


KIND = LayerKind(
    name="moe",
    settings=MoeConfig,
    letter="E",
    description="The mixture-of-experts layers. Under TP, `parallel.sequence` must be on.",
    is_feed_forward=True,
    needs_sequence_parallel="Megatron's MoE layer",
    training_keys=("aux_loss_weight", "bias_update_rate"),
)
