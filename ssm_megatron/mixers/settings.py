"""What the settings of a layer must answer, and the checks that they share."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol, get_args

from ssm_megatron.errors import SettingsError

Axis = Literal["tensor", "context"]
LISTED_SIZES = range(1, 129)  # among which an error looks for the legal ones


class LayerConfig(Protocol):
    """The settings of a kind of layer. Beside these two methods they may have any of:

    - `context_parallel_obstacle(hidden_size, ranks)`, if not every number of context ranks will do;
    - `for_layer(index)`, the settings of a model's `index`-th layer of this kind, if its layers differ;
    - `multiply_adds(hidden_size, length)`, a `MultiplyAdds` in place of the count from the mixer's weights;
    - `main_operator()`, its name and state size, so that a backend which lacks it is refused before ranks start;
    - `resolved(hidden_size)`, a dict of the settings with defaults worked out and without those that have no effect,
      by which an export finds out whether a family can express them.
    """

    def check(self, hidden_size: int) -> None:
        """Raises ValueError if the settings do not fit this hidden size."""

    def tensor_parallel_obstacle(self, hidden_size: int, ranks: int) -> str | None:
        """Why the layer cannot be split over this many ranks, if it cannot."""


class MultiplyAdds(NamedTuple):
    """Of one layer's forward pass, for one token."""

    projections: float
    mixing: float = 0  # along the sequence: convolutions, scans and attention


def parallel_obstacle(layers: Sequence[LayerConfig], hidden_size: int, axis: Axis, ranks: int) -> str | None:
    """The first reason why one of the layers cannot have this many ranks."""
    for layer in layers:
        obstacle = getattr(layer, f"{axis}_parallel_obstacle", None)
        if obstacle and (reason := obstacle(hidden_size, ranks)):
            return reason
    return None


def check_parallel_size(layers: Sequence[LayerConfig], hidden_size: int, axis: Axis, ranks: int) -> None:
    if reason := parallel_obstacle(layers, hidden_size, axis, ranks):
        legal = [n for n in LISTED_SIZES if not parallel_obstacle(layers, hidden_size, axis, n)]
        raise SettingsError(f"{axis} parallelism of {ranks} is impossible: {reason}. Legal sizes: {legal}")


def check_positive(settings: object, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive, not {value}")


def check_ranges(settings: object, *names: str) -> None:
    for name in names:
        low, high = getattr(settings, name)
        if not 0 < low <= high < math.inf:
            raise ValueError(f"{name} must be positive and in order, not [{low}, {high}]")


def check_dt_limit(limit: tuple[float, float] | None) -> None:
    if limit is not None and not 0 <= limit[0] <= limit[1]:
        raise ValueError(f"dt_limit must be in order and not negative, not {list(limit)}")


def check_choice(name: str, value: object, choices: Any) -> None:
    if value not in get_args(choices):
        raise ValueError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}")


def inner_size(expand: float, hidden_size: int) -> int:
    if not math.isclose(round(expand * hidden_size), expand * hidden_size):
        raise ValueError(f"expand={expand} times the hidden size {hidden_size} is not a whole number")
    return round(expand * hidden_size)


def undivided(owner: str, ranks: int, counts: dict[str, int]) -> str | None:
    """The tensor-parallel obstacle, if `ranks` does not divide one of `counts`."""
    return next((f"it must divide {owner}'s {count} {what}" for what, count in counts.items() if count % ranks), None)
