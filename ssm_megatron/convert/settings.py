"""A model's settings in one spelling, so that two models can be compared."""

import math
from collections.abc import Mapping
from typing import Any

from ssm_megatron.convert.blocks import Architecture
from ssm_megatron.errors import UserError
from ssm_megatron.mixers.registry import BUILT_IN

Settings = Mapping[str, Any]
# They shape training or speed, and no logit of given weights.
_NOT_COMPARED = {"init_std", "dropout"} | {
    f"{kind.name}.{key}" for kind in BUILT_IN.values() for key in (*kind.speed_keys, *kind.training_keys)
}


class InexpressibleError(UserError):
    def __init__(self, key: str, settings: Settings) -> None:
        value = settings[key]
        shown = "in this order" if key == "layers" else f"= {str(value).lower().replace('none', 'null')}"
        super().__init__(f"cannot express model.{key} {shown}")


def flattened(section: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in section.items():
        flat |= flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat


def nested(flat: Settings) -> dict[str, Any]:
    whole: dict[str, Any] = {}
    for key, value in flat.items():
        *path, name = key.split(".")
        section = whole
        for step in path:
            section = section.setdefault(step, {})
        section[name] = value
    return whole


def resolved(model: Architecture) -> dict[str, Any]:
    """Flat, with defaults worked out, and without the settings that have no effect."""
    values = {name: value for name, value in model.model_dump().items() if name in model.layers or name not in BUILT_IN}
    for name in set(model.layers):
        if hasattr(settings := model.settings_of(name), "resolved"):
            values[name] = settings.resolved(model.hidden_size)
    return flattened(values)


def check_same(wanted: Settings, found: Settings) -> None:
    for key in sorted(wanted, key=lambda key: key != "layers"):
        ours, theirs = wanted[key], found.get(key)
        close = isinstance(ours, float) and isinstance(theirs, float) and math.isclose(ours, theirs, rel_tol=1e-12)
        if ours != theirs and not close and key not in _NOT_COMPARED:
            raise InexpressibleError(key, wanted)
