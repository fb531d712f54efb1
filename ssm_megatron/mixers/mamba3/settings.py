from dataclasses import dataclass
from typing import Annotated, Literal

from ssm_megatron.mixers.settings import (
    Checked,
    MultiplyAdds,
    Must,
    PositiveFloat,
    PositiveInt,
    Range,
    inner_size,
    undivided,
)
from ssm_megatron.ops.mamba3.operator import MOST_RANKS


@dataclass(frozen=True, kw_only=True)
class Mamba3Config(Checked):
    """The settings of a Mamba-3 mixer, which are also the recipe keys under `model.mamba3`."""

    state_size: Annotated[int, Must("positive and even", lambda size: size > 0 and size % 2 == 0)] = 128
    """Elements of state for each channel."""
    head_dim: PositiveInt = 64
    """Channels in a head."""
    groups: PositiveInt = 1
    """Groups of heads that share B and C."""
    expand: PositiveFloat = 2
    """Inner size over hidden size."""
    rank: Annotated[int, Must(f"from 1 to {MOST_RANKS}", lambda rank: 1 <= rank <= MOST_RANKS)] = 1
    """Writes to the state and reads of it for each token. 1 is the single-input form (SISO), and more is MIMO."""
    rope_fraction: Annotated[float, Must("above 0 and at most 1", lambda fraction: 0 < fraction <= 1)] = 0.5
    """The part of the state that turns, rounded down to pairs. TP must divide the number of pairs."""
    A_activation: Literal["softplus", "heavy_tail"] = "softplus"
    """What makes a token's decay rate positive. mamba-ssm 2.3.2.post1 on PyPI has `softplus`. Its later source has
    `heavy_tail`, which is 1 + x above zero and 1 / (1 - x) below."""
    A_floor: PositiveFloat = 1e-4
    """The lowest decay rate."""
    output_norm: bool = False
    """Whether each head's output has an RMS norm before the gate."""
    norm_eps: PositiveFloat = 1e-5
    """The epsilon of that norm, and of the norms of B and C."""
    dt_init_range: Range = (0.001, 0.1)
    """Steps start log-uniform in this range. It does not clamp them."""
    chunk_size: PositiveInt | None = None
    """Tokens that are scanned together; by default the backend's choice. It changes speed and memory, not results."""

    @property
    def angles(self) -> int:
        return int(self.state_size * self.rope_fraction) // 2

    def sizes(self, hidden_size: int) -> tuple[int, int]:
        """Channels and heads."""
        inner = inner_size(self.expand, hidden_size)
        return inner, inner // self.head_dim

    def projected_rows(self, hidden_size: int) -> dict[str, int]:
        """The parts of the input projection. Each rank's B and C is one, so that TP cuts them by group."""
        inner, heads = self.sizes(hidden_size)
        keys = {f"{name}{rank}": self.groups * self.state_size for name in "BC" for rank in range(self.rank)}
        return {"z": inner, "x": inner, **keys, "dt": heads, "A": heads, "trapezoid": heads, "angles": self.angles}

    def check(self, hidden_size: int) -> None:
        inner, heads = self.sizes(hidden_size)
        if inner % self.head_dim:
            raise ValueError(f"head_dim={self.head_dim} must divide the {inner} channels")
        if heads % self.groups:
            raise ValueError(f"groups={self.groups} must divide the {heads} heads")
        if not self.angles:
            raise ValueError(f"rope_fraction={self.rope_fraction} turns no pair of state_size={self.state_size}")

    def tensor_parallel_obstacle(self, hidden_size: int, ranks: int) -> str | None:
        split = {"heads": self.sizes(hidden_size)[1], "rows of B": self.groups * self.state_size, "angles": self.angles}
        if obstacle := undivided("Mamba-3", ranks, split):
            return obstacle
        if self.groups % ranks and ranks % self.groups:
            return f"it must divide Mamba-3's {self.groups} groups, or be a multiple of them"
        return None

    def multiply_adds(self, hidden_size: int, length: int) -> MultiplyAdds:
        inner, _ = self.sizes(hidden_size)
        rows = sum(self.projected_rows(hidden_size).values())
        return MultiplyAdds(hidden_size * (rows + inner), 2 * self.rank * inner * self.state_size)  # writes and reads

    def main_operator(self) -> tuple[str, int]:
        return "mamba3", self.state_size
