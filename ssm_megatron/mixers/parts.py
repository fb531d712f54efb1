"""The modules that a mixer built, which its user may since have wrapped, parametrized or replaced."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

_HOOKED_SUFFIXES = ("_orig", "_g", "_v")  # of pruning, and of the older spectral and weight norms


def label_parts(mixer: nn.Module) -> None:
    for path, part in mixer.named_modules():
        vars(part)["_built_as"] = path.rpartition(".")[2]


def built_parts(mixer: nn.Module) -> list[nn.Module]:
    """In the order of their building, and without the modules that wrappers brought."""
    return [part for part in mixer.modules() if part is not mixer and "_built_as" in vars(part)]


def owner_of(mixer: nn.Module, key: str) -> tuple[nn.Module | None, str]:
    """The part that was built with this parameter, or else the module now in its place, and the name within it."""
    *path, name = key.split(".")
    owner = mixer
    for step in path:
        if (outer := owner._modules.get(step)) is None:
            return None, name
        owner = next((part for part in outer.modules() if vars(part).get("_built_as") == step), outer)
    return owner, name


def stored_in(owner: nn.Module | None, name: str) -> list[nn.Parameter]:
    """The parameter of this name, or those from which it is now computed."""
    if owner is None:
        return []
    if parametrize.is_parametrized(owner, name):
        return list(owner.get_submodule(f"parametrizations.{name}").parameters(recurse=False))
    names = [name] if name in owner._parameters else [name + suffix for suffix in _HOOKED_SUFFIXES]
    return [parameter for parameter in map(owner._parameters.get, names) if parameter is not None]


def own_reset(part: nn.Module) -> Callable[[nn.Module], None] | None:
    """The `reset_parameters` of its class."""
    return getattr(type(part), "reset_parameters", None)


class PartReset:
    """Stands as a part's `reset_parameters`, since a loop over `modules()` resets the parts after their mixer.

    Its references are weak, so that a deleted model's memory is freed at once. A part without its mixer resets as
    its class does.
    """

    def __init__(self, part: nn.Module, refill: Callable[[nn.Module], None] | None = None) -> None:
        self.part = weakref.ref(part)
        self.refill = None if refill is None else weakref.WeakMethod(refill)

    def __call__(self) -> None:
        part = self.part()
        assert part is not None
        reset = (self.refill and self.refill()) or own_reset(part)
        if reset is None:
            raise RuntimeError(f"this {type(part).__name__} has initial values only as a part of its mixer")
        reset(part)

    def __reduce__(self) -> tuple[Any, ...]:
        return PartReset, (self.part(),)
