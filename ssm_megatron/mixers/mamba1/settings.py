from dataclasses import dataclass
from typing import Literal

from ssm_megatron.mixers.settings import (
    check_choice,
    check_dt_limit,
    check_positive,
    check_ranges,
    inner_size,
    undivided,
)

InnerNorms = Literal["off", "learned", "plain"]


@dataclass(frozen=True, kw_only=True)
class Mamba1Config:
    """The settings of a Mamba-1 mixer, which are also the recipe keys under `model.mamba1`."""

    state_size: int = 16
    """Elements of state for each channel."""
    expand: float = 2
    """Inner size over hidden size."""
    conv_width: int = 4
    """Taps of the short convolution."""
    dt_rank: int | Literal["auto"] = "auto"
    """The width of dt before it is projected to the channels. `auto` is the hidden size over 16, rounded up."""
    conv_bias: bool = True
    """Whether the short convolution has a bias."""
    projection_bias: bool = False
    """Whether the input and output projections have biases."""
    inner_norms: InnerNorms = "off"
    """RMS norms on dt, B and C: `learned` as in Jamba, or `plain`, without weights, as in FalconMamba."""
    norm_eps: float = 1e-6
    """The epsilon of the inner norms."""
    dt_init_range: tuple[float, float] = (0.001, 0.1)
    """Steps start log-uniform in this range. It does not clamp them."""
    dt_limit: tuple[float, float] | None = None
    """[lowest, highest]: clamps the steps at run time. `.inf` is allowed."""

    def __post_init__(self) -> None:
        check_positive(self, "state_size", "expand", "conv_width", "norm_eps", *["dt_rank"] * (self.dt_rank != "auto"))
        check_ranges(self, "dt_init_range")
        check_dt_limit(self.dt_limit)
        check_choice("inner_norms", self.inner_norms, InnerNorms)

    def check(self, hidden_size: int) -> None:
        inner_size(self.expand, hidden_size)

    def tensor_parallel_obstacle(self, hidden_size: int, ranks: int) -> str | None:
        return undivided("Mamba-1", ranks, {"channels": inner_size(self.expand, hidden_size)})
