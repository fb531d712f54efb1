import dataclasses
import math
from dataclasses import dataclass
from typing import Literal

from ssm_megatron.mixers.settings import MultiplyAdds, check_choice, check_positive, check_ranges, undivided

FilterName = Literal["modal", "short", "medium", "implicit"]
Method = Literal["chunked", "fft"]


@dataclass(frozen=True, kw_only=True)
class Filter:
    groups: int | None = None
    """Distinct filters, each shared by neighbouring channels; by default one for each channel."""
    skip: bool = True
    """Whether there is a D."""

    def __post_init__(self) -> None:
        check_positive(self, "groups")


@dataclass(frozen=True, kw_only=True)
class ModalFilter(Filter):
    """The settings of a filter that is a sum of decaying modes."""

    modes: int = 16
    """Poles of each filter. They are stable for any parameter values."""
    complex: bool = False
    """Complex poles and residues."""
    rate_init_range: tuple[float, float] = (0.001, 1.0)
    """Decay rates start log-uniform in this range."""
    method: Method = "chunked"
    """How the filter is applied."""
    truncate: int | None = None
    """Keep this many taps, and run them as a FIR."""

    def __post_init__(self) -> None:
        check_positive(self, "groups", "modes", "truncate")
        check_ranges(self, "rate_init_range")
        check_choice("method", self.method, Method)
        if self.truncate and self.method == "fft":
            raise ValueError("a truncated filter runs as a FIR, so it cannot have method 'fft'")


@dataclass(frozen=True, kw_only=True)
class ShortFilter(Filter):
    """The settings of a filter whose few taps are learned directly."""

    taps: int = 7
    """The filter's length."""

    def __post_init__(self) -> None:
        check_positive(self, "groups", "taps")


@dataclass(frozen=True, kw_only=True)
class MediumFilter(Filter):
    """The settings of a filter whose taps are learned under a decay envelope."""

    taps: int = 128
    """The filter's length."""
    decay_range: tuple[float, float] | None = (1.0, 16.0)
    """The envelope's e-folds over the filter, from the first group to the last. `null` is no envelope."""

    def __post_init__(self) -> None:
        check_positive(self, "groups", "taps")
        if self.decay_range is not None:
            check_ranges(self, "decay_range")


@dataclass(frozen=True, kw_only=True)
class ImplicitFilter(Filter):
    """The settings of a filter that an MLP makes from time."""

    taps: int = 8192
    """The filter's length. Set it to the context length."""
    decay_range: tuple[float, float] = (3.0, 15.0)
    """The envelope's e-folds over the filter, from the first group to the last."""
    bands: int = 8
    """Frequencies in the MLP's encoding of time."""
    width: int = 64
    """The MLP's width."""
    depth: int = 2
    """The MLP's depth."""

    def __post_init__(self) -> None:
        check_positive(self, "groups", "taps", "bands", "width", "depth")
        check_ranges(self, "decay_range")


@dataclass(frozen=True, kw_only=True)
class HyenaConfig:
    """The settings of a Hyena mixer, which are also the recipe keys under `model.hyena`."""

    filter: FilterName | tuple[FilterName, ...] = "modal"
    """The kind of filter. A model's Hyena layers take the entries of a list in turn."""
    conv_width: int = 3
    """Taps of the short convolution."""
    conv_bias: bool = True
    """Whether the short convolution has a bias."""
    interleave: int | None = None
    """x2, x1 and v lie together for each head of this many channels; by default they lie end to end."""
    in_proj_bias: bool = False
    """Whether the input projection has a bias."""
    out_proj_bias: bool = False
    """Whether the output projection has a bias."""
    modal: ModalFilter = ModalFilter()
    """A filter that is a sum of decaying modes."""
    short: ShortFilter = ShortFilter()
    """A filter whose taps are learned directly."""
    medium: MediumFilter = MediumFilter()
    """A filter whose taps are learned directly, under a fixed decay envelope."""
    implicit: ImplicitFilter = ImplicitFilter()
    """A filter made by a sine MLP of time, under a decay envelope. Under CP it trades whole activations."""

    def __post_init__(self) -> None:
        check_positive(self, "conv_width", "interleave")
        for name in self.filter_names or [None]:
            check_choice("filter", name, FilterName)

    @property
    def filter_names(self) -> tuple[FilterName, ...]:
        return (self.filter,) if isinstance(self.filter, str) else tuple(self.filter)

    def for_layer(self, index: int) -> "HyenaConfig":
        """The settings of a model's `index`-th Hyena layer."""
        return dataclasses.replace(self, filter=self.filter_names[index % len(self.filter_names)])

    def check(self, hidden_size: int) -> None:
        if hidden_size % (self.interleave or 1):
            raise ValueError(f"interleave={self.interleave} must divide the hidden size {hidden_size}")
        for name in self.filter_names:
            if hidden_size % (groups := getattr(self, name).groups or 1):
                raise ValueError(f"{name}.groups={groups} must divide the hidden size {hidden_size}")

    def tensor_parallel_obstacle(self, hidden_size: int, ranks: int) -> str | None:
        return undivided(
            "Hyena", ranks, {"heads" if self.interleave else "channels": hidden_size // (self.interleave or 1)}
        )

    def multiply_adds(self, hidden_size: int, length: int) -> MultiplyAdds:
        (name,), modal = self.filter_names, self.modal
        if name == "modal":  # a complex mode takes a complex product, and then the real part of another
            inner: float = modal.truncate or modal.modes * (6 if modal.complex else 2)
        elif name == "implicit":  # a real FFT of twice the length, and its inverse; all rows share the filter's own
            inner = 5 * math.log2(2 * length)
        else:
            inner = getattr(self, name).taps
        return MultiplyAdds(4 * hidden_size**2, hidden_size * (3 * self.conv_width + inner))

    def main_operator(self) -> tuple[str, int]:
        return "modal_conv", self.modal.modes if self.filter == "modal" and not self.modal.truncate else 0
