"""Makes the backend and switches that `apply` is given the process's default, for as long as a handle holds them."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ssm_megatron.ops import dispatch
from ssm_megatron_patches.declaration import PatchError

# For each field of `Backend` that is held: its earlier value, and then the value once for each holder.
_held: dict[str, list[Any]] = {}


def hold(field: str, value: Any) -> Callable[[], None]:
    """Returns the function that releases it. The last release restores the earlier default."""
    values = _held.setdefault(field, [getattr(dispatch.default(), field)])
    if values[1:] and values[1] != value:
        raise PatchError(f"an earlier apply has set the backend's {field} to {values[1]}; undo that first")
    values.append(value)
    _set(field, value)

    def release() -> None:
        values.pop()
        if len(values) == 1:
            _set(field, _held.pop(field)[0])

    return release


def _set(field: str, value: Any) -> None:
    dispatch.set_default(dataclasses.replace(dispatch.default(), **{field: value}))
