"""Mixture-of-experts layers, which `ssm_megatron.mcore` builds from Megatron's modules."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

from ssm_megatron.mixers.kind import LayerKind
from ssm_megatron.mixers.mlp import Activation, matrix_count
from ssm_megatron.mixers.settings import Checked, MultiplyAdds, PositiveFloat, PositiveInt, undivided

NEGLIGIBLE_EPS = 1e-20


@dataclass(frozen=True, kw_only=True)
class MoeConfig(Checked):
    """The settings of a mixture-of-experts layer, which are also the recipe keys under `model.moe`.

    The layer computes `latent_up(sum of weight_e * expert_e(latent_down(x))) + sigmoid(shared_gate x) * shared(x)`.
    Conversion names its tensors `router`, `router_bias`, `experts.up.weight`, `experts.down.weight`, `latent_down.*`,
    `latent_up.*`, `shared.up.*`, `shared.down.*` and `shared_gate` [1,hidden].
    """

    experts: PositiveInt = 8
    """How many there are. `parallel.expert` deals them out among ranks."""
    top_k: PositiveInt = 2
    """Experts that each token chooses."""
    size: PositiveInt | None = None
    """Inner channels of each expert; by default 4 x the hidden size."""
    latent_size: PositiveInt | None = None
    """Channels that the chosen experts read and write, between one projection down and one up. The router and the
    shared expert still read all hidden channels. By default there are no such projections."""
    latent_bias: bool = False
    """Whether those two projections have biases."""
    activation: Activation = "swiglu"
    """`bilinear` is a gate with no activation."""
    aux_loss_weight: float = 0.01
    """The weight of Megatron's balancing loss, which each layer takes over each micro-batch, without padding. It is not
    in the reported loss."""
    scores: Literal["softmax", "sigmoid"] = "softmax"
    """How the router's logits become the experts' scores."""
    router_bias: bool | None = None
    """Each expert has a bias that is added to its score for the choice alone. It starts at zero or comes from a
    checkpoint. It needs `sigmoid` scores, and with those is on by default."""
    bias_update_rate: float = 0.0
    """After each step, this is added to the bias of every expert that got fewer of the step's tokens than the mean, and
    taken from those that got more. It needs `router_bias`. Megatron's usual rate is 0.001."""
    renormalize: bool | None = None
    """Divide the chosen scores by their sum; by default if `top_k` > 1."""
    renormalize_eps: PositiveFloat = NEGLIGIBLE_EPS
    """Added to that sum. LFM2 has 1e-6."""
    routed_multiplier: PositiveFloat = 1.0
    """Scales the chosen experts' weights."""
    groups: PositiveInt = 1
    """Groups of neighbouring experts. A group counts for the sum of its two best scores."""
    top_groups: PositiveInt = 1
    """A token chooses only within this many of its best groups."""
    shared_size: PositiveInt | None = None
    """Inner channels of one more expert, which serves every token."""
    shared_bias: bool = False
    """Whether the shared expert has biases."""
    shared_gate: bool = False
    """Weight the shared expert by the sigmoid of a one-row projection of the token, as Qwen does."""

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
        if self.router_bias and self.scores != "sigmoid":
            raise ValueError("router_bias needs scores=sigmoid")
        if self.bias_update_rate and not self.has_router_bias:
            raise ValueError("bias_update_rate has no bias to move, since router_bias is false")
        if self.groups > 1 and (self.experts % self.groups or self.experts == self.groups):
            raise ValueError(f"groups={self.groups} must divide the {self.experts} experts, and leave two to a group")
        if self.top_groups > self.groups or self.top_groups * self.experts // self.groups < self.top_k:
            raise ValueError(f"top_groups={self.top_groups} must be at most groups, and hold top_k experts")
        for key in ("shared_bias", "shared_gate"):
            if getattr(self, key) and self.shared_size is None:
                raise ValueError(f"{key} needs a shared expert; set shared_size")
        if self.latent_bias and self.latent_size is None:
            raise ValueError("latent_bias needs the latent projections; set latent_size")

    @property
    def has_router_bias(self) -> bool:
        return self.scores == "sigmoid" if self.router_bias is None else self.router_bias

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
        routed = self.top_k * (self.size or 4 * hidden_size) * (self.latent_size or hidden_size)
        experts = matrix_count(self.activation) * (routed + (self.shared_size or 0) * hidden_size)
        return MultiplyAdds(experts + hidden_size * (self.experts + self.shared_gate + 2 * (self.latent_size or 0)))

    def resolved(self, hidden_size: int) -> dict[str, Any]:
        values = asdict(self) | {"size": self.size or 4 * hidden_size, "renormalize": self.renormalizes}
        if not self.renormalizes:
            del values["renormalize_eps"]
        return values | {"router_bias": self.has_router_bias}


KIND = LayerKind(
    name="moe",
    settings=MoeConfig,
    letter="E",
    description="The mixture-of-experts layers. Under TP, `parallel.sequence` must be on.",
    is_feed_forward=True,
    needs_sequence_parallel="Megatron's MoE layer",
    training_keys=("aux_loss_weight", "bias_update_rate"),
)
