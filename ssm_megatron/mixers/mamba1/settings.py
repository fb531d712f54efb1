import math
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from ssm_megatron.mixers.settings import (
    Checked,
    Limit,
    MultiplyAdds,
    Must,
    PositiveFloat,
    PositiveInt,
    Range,
    inner_size,
    undivided,
)


@dataclass(frozen=True, kw_only=True)
class Mamba1Config(Checked):
    """The settings of a Mamba-1 mixer, which are also the recipe keys under `model.mamba1`."""

    state_size: PositiveInt = 16
    """Elements of state for each channel."""
    expand: PositiveFloat = 2
    """Inner size over hidden size."""
    conv_width: PositiveInt = 4
    """Taps of the short convolution."""
    dt_rank: Annotated[int | Literal["auto"], Must("positive", lambda rank: rank == "auto" or rank > 0)] = "auto"
    """The width of dt before it is projected to the channels. `auto` is the hidden size over 16, rounded up."""
    conv_bias: bool = True
    """Whether the short convolution has a bias."""
    projection_bias: bool = False
    """Whether the input and output projections have biases."""
    inner_norms: Literal["off", "learned", "plain"] = "off"
    """RMS norms on dt, B and C: `learned` as in Jamba, or `plain`, without weights, as in FalconMamba."""
    norm_eps: PositiveFloat = 1e-6
    """The epsilon of the inner norms."""
    dt_init_range: Range = (0.001, 0.1)
    """Steps start log-uniform in this range. It does not clamp them."""
    dt_limit: Limit | None = None
    """[lowest, highest]: clamps the steps at run time. `.inf` is allowed."""

    def selection_rank(self, hidden_size: int) -> int:
        """`dt_rank` as a number."""
        return math.ceil(hidden_size / 16) if self.dt_rank == "auto" else self.dt_rank

    def check(self, hidden_size: int) -> None:
        inner_size(self.expand, hidden_size)

    def tensor_parallel_obstacle(self, hidden_size: int, ranks: int) -> str | None:
        return undivided("Mamba-1", ranks, {"channels": inner_size(self.expand, hidden_size)})

    def multiply_adds(self, hidden_size: int, length: int) -> MultiplyAdds:
        inner, state, rank = inner_size(self.expand, hidden_size), self.state_size, self.selection_rank(hidden_size)
        return MultiplyAdds(inner * (3 * hidden_size + 2 * rank + 2 * state), inner * (self.conv_width + 2 * state))

    def main_operator(self) -> tuple[str, int]:
        return "selective_scan", self.state_size

    def resolved(self, hidden_size: int) -> dict[str, Any]:
        values = asdict(self) | {"dt_rank": self.selection_rank(hidden_size)}
        if self.inner_norms == "off":
            del values["norm_eps"]
        return values | {"dt_limit": self.dt_limit or (0.0, math.inf)}
