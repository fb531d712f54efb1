"""The settings of attention, MLP and MoE layers, which `ssm_megatron.mcore` builds from Megatron's modules."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from ssm_megatron.mixers.settings import check_choice, check_positive, undivided

Activation = Literal["swiglu", "geglu", "bilinear", "gelu", "relu2"]
GATED = ("swiglu", "geglu", "bilinear")
FUSED = ("swiglu", "relu2")  # Megatron's fused GELUs are the tanh approximation, which is another model
Scores = Literal["softmax", "sigmoid"]


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    heads: int | None = None
    """Query heads; by default as many as fill the hidden size."""
    kv_heads: int | None = None
    """Key-value heads; by default `heads`. Fewer gives grouped-query attention."""
    head_dim: int | None = None
    """Channels in a head; by default the hidden size over `heads`, or 64 if neither is given."""
    rope_fraction: float = 0.0
    """The part of each head that RoPE rotates. Positions restart in each packed document."""
    rope_base: float = 10000.0
    """The base of RoPE's frequencies."""
    rope_interpolation: float = 1.0
    """Positions are divided by it."""
    scale: float | None = None
    """Multiplies the scores before the softmax; by default `head_dim^-0.5`."""
    qkv_bias: bool = False
    """Whether the query, key and value projections have biases."""
    out_bias: bool = False
    """Whether the output projection has a bias."""

    def __post_init__(self) -> None:
        check_positive(self, "heads", "kv_heads", "head_dim", "rope_base", "rope_interpolation", "scale")
        if not 0 <= self.rope_fraction <= 1:
            raise ValueError(f"rope_fraction must be from 0 to 1, not {self.rope_fraction}")

    def sizes(self, hidden_size: int) -> tuple[int, int, int]:
        """Heads, key-value heads and head size."""
        head_dim = self.head_dim or (hidden_size // self.heads if self.heads else 64)
        heads = self.heads or hidden_size // head_dim
        return heads, self.kv_heads or heads, head_dim

    def check(self, hidden_size: int) -> None:
        heads, kv_heads, head_dim = self.sizes(hidden_size)
        if not (self.heads and self.head_dim) and heads * head_dim != hidden_size:
            raise ValueError(f"the hidden size {hidden_size} is not whole heads; give both heads and head_dim")
        if heads % kv_heads:
            raise ValueError(f"kv_heads={kv_heads} must divide the {heads} heads")
        if self.rope_fraction * head_dim % 2:
            raise ValueError(f"rope_fraction={self.rope_fraction} of head_dim={head_dim} must be an even number")

    def tensor_parallel_obstacle(self, hidden_size: int, ranks: int) -> str | None:
        heads, kv_heads, head_dim = self.sizes(hidden_size)
        if kv_heads % ranks and ranks % kv_heads:
            return f"it must divide attention's {kv_heads} kv_heads, or be a multiple of them"
        return undivided("attention", ranks, {"heads": heads, "rows": (heads + 2 * kv_heads) * head_dim})


@dataclass(frozen=True, kw_only=True)
class MlpConfig:
    size: int | None = None
    """Inner channels; by default 4 x the hidden size."""
    activation: Activation = "swiglu"
    """`bilinear` is a gate with no activation."""
    first_activation: Activation | None = None
    """The activation of the model's first MLP; by default `activation`."""
    bias: bool = False
    """Whether the projections have biases."""

    def __post_init__(self) -> None:
        check_positive(self, "size")
        check_choice("activation", self.activation, Activation)
        check_choice("first_activation", self.first_activation or self.activation, Activation)

    def for_layer(self, index: int) -> "MlpConfig":
        """The settings of a model's `index`-th MLP."""
        activation = (index == 0 and self.first_activation) or self.activation
        return dataclasses.replace(self, activation=activation, first_activation=None)

    def check(self, hidden_size: int) -> None:
        """Any hidden size fits."""

    def tensor_parallel_obstacle(self, hidden_size: int, ranks: int) -> str | None:
        return undivided("the MLP", ranks, {"channels": self.size or 4 * hidden_size})


@dataclass(frozen=True, kw_only=True)
class MoeConfig:
    experts: int = 8
    """How many there are. Every rank holds a share of all experts."""
    top_k: int = 2
    """Experts that each token chooses."""
    size: int | None = None
    """Inner channels of each expert; by default 4 x the hidden size."""
    activation: Activation = "swiglu"
    """`bilinear` is a gate with no activation."""
    aux_loss_weight: float = 0.01
    """The weight of Megatron's balancing loss, which is taken over each micro-batch, padding included. It is not in the
    reported loss."""
    scores: Scores = "softmax"
    """With `sigmoid`, each expert has a bias that is added to its score for the choice alone. It starts at zero or
    comes from a checkpoint, and training leaves it as it is."""
    renormalize: bool | None = None
    """Divide the chosen scores by their sum; by default if `top_k` > 1."""
    routed_multiplier: float = 1.0
    """Scales the chosen experts' weights."""
    groups: int = 1
    """Groups of neighbouring experts. A group counts for the sum of its two best scores."""
    top_groups: int = 1
    """A token chooses only within this many of its best groups."""
    shared_size: int | None = None
    """Inner channels of one more expert, which serves every token with weight 1."""
    shared_bias: bool = False
    """Whether the shared expert has biases."""

    def __post_init__(self) -> None:
        check_positive(self, "experts", "top_k", "size", "routed_multiplier", "groups", "top_groups", "shared_size")
        check_choice("scores", self.scores, Scores)
        check_choice("activation", self.activation, Activation)
        if self.top_k > self.experts:
            raise ValueError(f"top_k={self.top_k} exceeds experts={self.experts}")
        if not self.aux_loss_weight >= 0:
            raise ValueError(f"aux_loss_weight must not be negative, but is {self.aux_loss_weight}")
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
