"""Installs patches and takes them out again."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self


class PatchError(RuntimeError):
    """A patch could not be applied, and so none was."""


@dataclass(frozen=True)
class Patch:
    target: str  # "module:attribute" or "module:Class.attribute"
    wrap: Callable[[Any], Any]  # from the original to its replacement
    reason: str
    may_be_missing: bool = False  # `wrap` then gets None


class PatchStatus(NamedTuple):
    target: str
    reason: str


@dataclass
class _Installed:
    reason: str
    owner: Any
    attribute: str
    original: Any
    added: bool  # the owner had no such attribute of its own
    holders: int = 0


_installed: dict[str, _Installed] = {}


class Handle:
    """Patches stay until every handle that holds them is undone."""

    def __init__(self, targets: list[str]) -> None:
        self._targets = targets

    def undo(self) -> None:
        while self._targets:
            entry = _installed[target := self._targets.pop()]
            entry.holders -= 1
            if entry.holders:
                continue
            del _installed[target]
            if entry.added:
                delattr(entry.owner, entry.attribute)
            else:
                setattr(entry.owner, entry.attribute, entry.original)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def status() -> list[PatchStatus]:
    """What is patched now, and why."""
    return [PatchStatus(target, entry.reason) for target, entry in _installed.items()]


def install(patches: Sequence[Patch]) -> Handle:
    # Finding targets imports modules, and none should capture a replacement that could then not be undone.
    found = [_find(patch) for patch in patches]
    replacements = [patch.wrap(entry.original) for patch, entry in zip(patches, found, strict=True)]
    for patch, entry, replacement in zip(patches, found, replacements, strict=True):
        if not entry.holders:
            setattr(entry.owner, entry.attribute, replacement)
            _installed[patch.target] = entry
        entry.holders += 1
    return Handle([patch.target for patch in patches])


def _find(patch: Patch) -> _Installed:
    if entry := _installed.get(patch.target):
        if entry.reason != patch.reason:
            raise PatchError(f"{patch.target} is already patched because {entry.reason}; undo that first")
        return entry
    module, _, path = patch.target.partition(":")
    parent, _, attribute = path.rpartition(".")
    try:
        owner = pkgutil.resolve_name(f"{module}:{parent}")
        original = getattr(owner, attribute, None) if patch.may_be_missing else getattr(owner, attribute)
    except (ImportError, AttributeError) as error:
        raise PatchError(f"cannot patch {patch.target}: {error}") from error
    own = attribute in vars(owner) if isinstance(owner, type) else hasattr(owner, attribute)
    return _Installed(patch.reason, owner, attribute, original, added=not own)
