"""Where settings were written, so that an error can name the file and the line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_WORD = re.compile(r"(?<![\w./-])([A-Za-z]\w*(?:\.\w+|\[\d+\])*)([=:]?)")


class Location(NamedTuple):
    where: str  # such as "a.yaml, line 3"
    is_section: bool = False  # whose keys merge with those below, where any other value replaces them
    text: str | None = None  # of a single value, as it was typed


@dataclass(frozen=True)
class Locations:
    """One table for each source, from the lowest. Keys are spelled `a.b[0]`, and "" is the source itself."""

    sources: tuple[dict[str, Location], ...] = field(default=(), compare=False)  # equal settings may come from anywhere

    @classmethod
    def all_at(cls, where: str, values: Any) -> "Locations":
        return cls((dict(_all_at(where, values, "")),))

    def __add__(self, over: "Locations") -> "Locations":
        return Locations(self.sources + over.sources)

    def given(self, key: str) -> Location | None:
        """None for a key that was left to its default."""
        for table in reversed(self.sources):
            nearest = next((name for name in _key_and_parents(key) if name in table), None)
            if nearest is not None and (nearest == key or not table[nearest].is_section):
                return table[nearest]
        return None

    def at(self, key: str, message: str) -> str:
        """`message` behind the location of `key`, or else of the nearest section around it."""
        location = next(filter(None, map(self.given, _key_and_parents(key))), None)
        return f"{location.where}: {message}" if location else message

    def cite(self, message: str, section: str = "") -> str:
        """`message` behind the location of the first key that it names, and before those of the others.

        It may name the keys of `section` without that section.
        """
        named: dict[str, str] = {}
        for word, mark in _WORD.findall(message):
            keys = [joined(section, word)] * bool(section) + [word] * bool("." in word or mark)
            for key in keys:
                location = self.given(key)
                if location and not location.is_section and not f"{section}.".startswith(f"{key}."):
                    named.setdefault(location.where, key)
                    break
        if not named:
            return self.at(section, message) if section else message
        first, *others = named
        also = "; ".join(f"{named[where]}: {where}" for where in others)
        return f"{first}: {message}" + (f" [{also}]" if others else "")


def joined(section: str, name: object) -> str:
    return f"{section}.{name}" if section else str(name)


def _key_and_parents(key: str) -> list[str]:
    return [key, *(key[: cut.start()] for cut in reversed(list(re.finditer(r"[.\[]", key)))), ""]


def _all_at(where: str, value: Any, key: str) -> Iterator[tuple[str, Location]]:
    yield key, Location(where, value is None or isinstance(value, dict))
    for name, inner in value.items() if isinstance(value, dict) else ():
        yield from _all_at(where, inner, joined(key, name))
