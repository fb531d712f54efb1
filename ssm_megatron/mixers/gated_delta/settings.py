from dataclasses import asdict, dataclass
from typing import Any, Literal

from ssm_megatron.mixers.settings import Checked, MultiplyAdds, PositiveFloat, PositiveInt, Range, undivided


@dataclass(frozen=True, kw_only=True)
class GatedDeltaConfig(Checked):
    """The settings of a delta-rule mixer, which are also the recipe keys under `model.gated_delta`.

    The defaults make a Gated DeltaNet. Kimi Delta Attention has `decay="channel"`, `gate="sigmoid"`, and the head
    size as `decay_rank` and `gate_rank`. `GatedDelta` lists the parameters.
    """

    key_heads: PositiveInt = 16
    """Heads of queries and keys."""
    value_heads: PositiveInt | None = None
    """Heads of values, each with a state; by default `key_heads`. Neighbours share a key head."""
    key_head_dim: PositiveInt = 128
    """Channels in a head of queries or keys."""
    value_head_dim: PositiveInt = 128
    """Channels in a head of values."""
    decay: Literal["head", "channel", "off"] = "head"
    """One decay for each value head (Gated DeltaNet), one for each row of its state (Kimi Delta Attention), or none
    (DeltaNet)."""
    decay_rank: PositiveInt | None = None
    """The width of a bottleneck through which the decay is projected; by default there is none."""
    gate: Literal["silu", "sigmoid"] = "silu"
    """The activation of the output gate."""
    gate_rank: PositiveInt | None = None
    """The width of a bottleneck through which the output gate is projected; by default there is none."""
    negative_eigenvalues: bool = False
    """Whether beta, the strength of a write, runs up to 2 and not 1, so that a write can reflect the state."""
    normalize_qk: bool = True
    """Whether queries and keys are scaled to unit length. Longer keys can make the state grow without bound."""
    conv_width: PositiveInt = 4
    """Taps of the short convolution."""
    conv_bias: bool = False
    """Whether the short convolution has a bias."""
    projection_bias: bool = False
    """Whether the input and output projections have biases."""
    norm_eps: PositiveFloat = 1e-6
    """The epsilon of the RMS norm over each head's output."""
    chunk_size: PositiveInt | None = None
    """Tokens between stored states; by default the backend's choice. It changes speed and memory, not results."""
    dt_init_range: Range = (0.001, 0.1)
    """Steps start log-uniform in this range. A token's log decay is minus its step times the decay rate."""
    A_init_range: Range = (1, 16)
    """Decay rates start uniform in this range."""

    @property
    def heads(self) -> int:
        return self.value_heads or self.key_heads

    @property
    def values(self) -> int:
        return self.heads * self.value_head_dim

    @property
    def decays(self) -> int:
        """How many a token has."""
        return {"head": self.heads, "channel": self.heads * self.key_head_dim, "off": 0}[self.decay]

    def convolved_rows(self) -> dict[str, int]:
        keys = self.key_heads * self.key_head_dim
        return {"query": keys, "key": keys, "value": self.values}

    def projected_rows(self) -> dict[str, int]:
        """The parts of the input projection, in order."""
        alpha = {"alpha": self.decay_rank or self.decays} if self.decays else {}
        return self.convolved_rows() | {"z": self.gate_rank or self.values, "beta": self.heads} | alpha

    def check(self, hidden_size: int) -> None:
        if self.heads % self.key_heads:
            raise ValueError(f"key_heads={self.key_heads} must divide value_heads={self.heads}")
        if self.decay_rank and not self.decays:
            raise ValueError(f"decay_rank={self.decay_rank} would have no effect, since decay is off")

    def tensor_parallel_obstacle(self, hidden_size: int, ranks: int) -> str | None:
        split = {
            "value heads": self.heads,
            "rows of keys": self.key_heads * self.key_head_dim,
            "rows of decay_rank": self.decay_rank or 0,
            "rows of gate_rank": self.gate_rank or 0,
        }
        if obstacle := undivided("the delta rule", ranks, split):
            return obstacle
        if self.key_heads % ranks and ranks % self.key_heads:
            return f"it must divide the delta rule's {self.key_heads} key heads, or be a multiple of them"
        return None

    def multiply_adds(self, hidden_size: int, length: int) -> MultiplyAdds:
        outer = hidden_size * (sum(self.projected_rows().values()) + self.values)
        bottlenecks = (self.decay_rank or 0) * self.decays + (self.gate_rank or 0) * self.values
        rule = 3 * self.values * self.key_head_dim  # a read with the key, a write, and a read with the query
        return MultiplyAdds(outer + bottlenecks, sum(self.convolved_rows().values()) * self.conv_width + rule)

    def main_operator(self) -> tuple[str, int]:
        return "delta_rule", self.key_head_dim

    def resolved(self, hidden_size: int) -> dict[str, Any]:
        return asdict(self) | {"value_heads": self.heads}
