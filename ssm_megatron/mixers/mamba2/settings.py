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

_ALL_POSITIVE = Must("five positive numbers", lambda values: len(values) == 5 and all(0 < v < math.inf for v in values))


@dataclass(frozen=True, kw_only=True)
class Mamba2Config(Checked):
    """The settings of a Mamba-2 mixer, which are also the recipe keys under `model.mamba2`."""

    state_size: PositiveInt = 128
    """Elements of state for each channel."""
    head_dim: PositiveInt = 64
    """Channels in a head."""
    groups: PositiveInt = 1
    """Groups of heads that share B and C."""
    expand: PositiveFloat = 2
    """Inner size over hidden size."""
    ssm_size: PositiveInt | None = None
    """Channels that are scanned; by default the inner size. The rest form a gated MLP, which comes before them in the
    output projection."""
    conv_width: PositiveInt = 4
    """Taps of the short convolution."""
    chunk_size: PositiveInt | None = None
    """Tokens between stored states; by default the backend's choice. It changes speed and memory, not results."""
    conv_bias: bool = True
    """Whether the short convolution has a bias."""
    projection_bias: bool = False
    """Whether the input and output projections have biases."""
    out_proj_bias: bool | None = None
    """Whether the output projection has a bias; by default `projection_bias`."""
    in_proj_multipliers: Annotated[tuple[float, ...], _ALL_POSITIVE] = (1.0, 1.0, 1.0, 1.0, 1.0)
    """Scale z, x, B, C and dt as they leave the input projection, before the convolution and dt's bias."""
    D_per_channel: bool = False
    """One skip weight for each channel, not for each head."""
    norm: Literal["after_gate", "before_gate", "off"] = "after_gate"
    """Where the RMS norm stands. `off` keeps the gate."""
    norm_groups: PositiveInt | None = None
    """Groups of channels that are normalised together; by default `groups`. TP must divide it, or be a multiple of
    it."""
    norm_eps: PositiveFloat = 1e-5
    """The epsilon of that norm."""
    dt_init_range: Range = (0.001, 0.1)
    """Steps start log-uniform in this range. It does not clamp them."""
    dt_limit: Limit | None = None
    """[lowest, highest]: clamps the steps at run time. `.inf` is allowed."""
    A_init_range: Range = (1, 16)
    """Decay rates start uniform in this range."""

    @property
    def has_out_proj_bias(self) -> bool:
        return self.projection_bias if self.out_proj_bias is None else self.out_proj_bias

    def sizes(self, hidden_size: int) -> tuple[int, int, int]:
        """Scanned channels, MLP channels and heads."""
        inner = inner_size(self.expand, hidden_size)
        scanned = self.ssm_size or inner
        return scanned, inner - scanned, scanned // self.head_dim

    def check(self, hidden_size: int) -> None:
        scanned, mlp, heads = self.sizes(hidden_size)
        if mlp < 0:
            raise ValueError(f"ssm_size={scanned} exceeds the inner size {scanned + mlp}")
        if scanned % self.head_dim:
            raise ValueError(f"head_dim={self.head_dim} must divide the {scanned} scanned channels")
        if heads % self.groups:
            raise ValueError(f"groups={self.groups} must divide the {heads} heads")
        if scanned % (self.norm_groups or 1):
            raise ValueError(f"norm_groups={self.norm_groups} must divide the {scanned} scanned channels")

    def tensor_parallel_obstacle(self, hidden_size: int, ranks: int) -> str | None:
        _, mlp, heads = self.sizes(hidden_size)
        split = {"heads": heads, "rows of B": self.groups * self.state_size, "MLP channels": mlp}
        if obstacle := undivided("Mamba-2", ranks, split):
            return obstacle
        for what, groups in {"groups": self.groups, "norm groups": self.norm_groups or self.groups}.items():
            if groups % ranks and ranks % groups:
                return f"it must divide Mamba-2's {groups} {what}, or be a multiple of them"
        return None

    def multiply_adds(self, hidden_size: int, length: int) -> MultiplyAdds:
        scanned, mlp, heads = self.sizes(hidden_size)
        keys = 2 * self.groups * self.state_size
        mixing = (scanned + keys) * self.conv_width + 2 * scanned * self.state_size  # a write and a read
        return MultiplyAdds(hidden_size * (3 * (scanned + mlp) + keys + heads), mixing)

    def main_operator(self) -> tuple[str, int]:
        return "ssd", self.state_size

    def resolved(self, hidden_size: int) -> dict[str, Any]:
        values = asdict(self) | {
            "ssm_size": self.ssm_size if self.sizes(hidden_size)[1] else None,
            "out_proj_bias": self.has_out_proj_bias,
            "norm_groups": self.norm_groups or self.groups,
            "dt_limit": self.dt_limit or (0.0, math.inf),
        }
        if self.norm == "off":
            del values["norm_groups"], values["norm_eps"]
        return values
