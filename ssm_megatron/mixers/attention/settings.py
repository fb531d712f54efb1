from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from ssm_megatron.mixers.settings import Checked, MultiplyAdds, Must, PositiveFloat, PositiveInt, undivided


@dataclass(frozen=True, kw_only=True)
class AttentionConfig(Checked):
    """The settings of an attention layer, which are also the recipe keys under `model.attention`."""

    heads: PositiveInt | None = None
    """Query heads; by default as many as fill the hidden size."""
    kv_heads: PositiveInt | None = None
    """Key-value heads; by default `heads`. Fewer gives grouped-query attention."""
    head_dim: PositiveInt | None = None
    """Channels in a head; by default the hidden size over `heads`, or 64 if neither is given."""
    rope_fraction: Annotated[float, Must("from 0 to 1", lambda fraction: 0 <= fraction <= 1)] = 0.0
    """The part of each head that RoPE rotates. Positions restart in each packed document."""
    rope_base: PositiveFloat = 10000.0
    """The base of RoPE's frequencies."""
    rope_interpolation: PositiveFloat = 1.0
    """Positions are divided by it."""
    rope_rounding: Literal["bf16", "fp16"] | None = None
    """Round RoPE's frequencies to this precision, as a 16-bit Evo 2 stores them."""
    scale: PositiveFloat | None = None
    """Multiplies the scores before the softmax; by default `head_dim^-0.5`."""
    qkv_bias: bool = False
    """Whether the query, key and value projections have biases."""
    out_bias: bool = False
    """Whether the output projection has a bias."""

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

    def multiply_adds(self, hidden_size: int, length: int) -> MultiplyAdds:
        heads, kv_heads, head_dim = self.sizes(hidden_size)
        seen = (length + 1) / 2  # keys, on average; fewer if documents are packed
        return MultiplyAdds(2 * hidden_size * (heads + kv_heads) * head_dim, 2 * heads * head_dim * seen)

    def resolved(self, hidden_size: int) -> dict[str, Any]:
        heads, kv_heads, head_dim = self.sizes(hidden_size)
        values = asdict(self) | {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
        if not self.rope_fraction:
            del values["rope_base"], values["rope_interpolation"], values["rope_rounding"]
        return values | {"scale": self.scale or head_dim**-0.5}
