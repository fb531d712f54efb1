from dataclasses import dataclass

from ssm_megatron.mixers.settings import Checked, MultiplyAdds, PositiveInt, undivided


@dataclass(frozen=True, kw_only=True)
class ShortConvConfig(Checked):
    """The settings of a gated short convolution, which are also the recipe keys under `model.short_conv`."""

    conv_width: PositiveInt = 3
    """Taps of the convolution."""
    conv_bias: bool = False
    """Whether the convolution has a bias."""
    projection_bias: bool = False
    """Whether the input and output projections have biases."""

    def check(self, hidden_size: int) -> None:
        """Any hidden size fits."""

    def tensor_parallel_obstacle(self, hidden_size: int, ranks: int) -> str | None:
        return undivided("the short convolution", ranks, {"channels": hidden_size})

    def multiply_adds(self, hidden_size: int, length: int) -> MultiplyAdds:
        return MultiplyAdds(4 * hidden_size**2, hidden_size * self.conv_width)

    def main_operator(self) -> tuple[str, int]:
        return "causal_conv", 0
