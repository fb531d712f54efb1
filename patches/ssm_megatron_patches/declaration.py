"""What a patch is, and how its target is found and checked."""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

ABSENT: Any = object()


class PatchError(RuntimeError):
    """A patch could not be applied, and so none was."""


class PatchWarning(UserWarning):
    """The patches were applied, but to code that they were not tested with."""


@dataclass(frozen=True)
class Patch:
    target: str  # "module:attribute", "module:Class.attribute", or "module" for its entry in `sys.modules`
    wrap: Callable[[Any], Any]  # from the original to its replacement
    reason: str
    may_be_missing: bool = False  # `wrap` then gets None
    # What the replacement relies on: the leading parameters in order, and after a * others by name.
    signature: str | None = None
    only_if: str = ""  # a flag in mcore/versions.py, by name, since that imports Megatron
    on_import: bool = False  # it waits until something else imports its module
    rebinds: bool = True  # whether other modules that hold the original get the replacement too
    bypasses: tuple[str, ...] = ()  # code that no longer runs, so that another's patch on it would be lost
    setting: Any = None  # two handles can share a patch only if this is equal

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]


@dataclass(frozen=True)
class Site:
    """Where a target is kept. `original` is as it is stored there: a static method is still wrapped."""

    owner: Any  # None for `sys.modules`
    name: str
    original: Any

    @classmethod
    def of(cls, target: str) -> "Site":
        module, colon, path = target.partition(":")
        if not colon:
            return cls(None, module, sys.modules.get(module, ABSENT))
        parent, _, name = path.rpartition(".")
        try:
            owner = pkgutil.resolve_name(f"{module}:{parent}")
        except (ImportError, AttributeError) as error:
            raise PatchError(f"cannot patch {target}: {error}") from error
        return cls(owner, name, _stored(owner, name))

    @property
    def stored(self) -> Any:
        return sys.modules.get(self.name, ABSENT) if self.owner is None else _stored(self.owner, self.name)

    @property
    def value(self) -> Any:
        """As callers see it, perhaps inherited."""
        return self.stored if self.owner is None else getattr(self.owner, self.name, ABSENT)

    def store(self, value: Any) -> None:
        if self.owner is None:
            sys.modules.pop(self.name, None) if value is ABSENT else sys.modules.update({self.name: value})
        elif value is not ABSENT:
            setattr(self.owner, self.name, value)
        elif self.stored is not ABSENT:
            delattr(self.owner, self.name)


def _stored(owner: Any, name: str) -> Any:
    return vars(owner).get(name, ABSENT) if isinstance(owner, type) else getattr(owner, name, ABSENT)


def check_target(patch: Patch, value: Any) -> None:
    if value is ABSENT:
        if not patch.may_be_missing:
            raise PatchError(f"cannot patch {patch.target}: it does not exist")
        return
    if patch.signature is None:
        return
    if not callable(value):
        raise PatchError(f"cannot patch {patch.target}: it is {value!r}, which cannot be called")
    found = inspect.signature(value)
    leading, _, by_name = (part.replace(",", " ").split() for part in patch.signature.partition("*"))
    named = [name for name, p in found.parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    # Another patcher's wrapper may pass everything on, and then says nothing of the names.
    passes_on = len(found.parameters) == len(named) + 2 and named == leading[: len(named)]
    if not passes_on and (named[: len(leading)] != leading or not set(by_name) <= set(named)):
        expected = f"({patch.signature}, ...)"
        raise PatchError(f"cannot patch {patch.target}: it takes ({', '.join(found.parameters)}), not {expected}")
