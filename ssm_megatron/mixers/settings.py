"""Checks that the settings of all layers share."""

import math
from typing import Any, Protocol, get_args


class LayerConfig(Protocol):
    def check(self, hidden_size: int) -> None:
        """Raises ValueError if the settings do not fit this hidden size."""

    def tensor_parallel_obstacle(self, hidden_size: int, ranks: int) -> str | None:
        """Why the layer cannot be split over this many ranks, if it cannot."""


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
