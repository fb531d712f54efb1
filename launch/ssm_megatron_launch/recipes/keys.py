"""Checks the keys of a raw recipe against the schema, and words pydantic's errors for people."""

import dataclasses
import difflib
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError

from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.recipes.schema import Recipe


def _fields(section: Any) -> dict[str, Any]:
    """Empty for anything but a section."""
    if isinstance(section, type) and issubclass(section, BaseModel):
        return {name: field.annotation for name, field in section.model_fields.items()}
    return typing.get_type_hints(section) if dataclasses.is_dataclass(section) else {}


def all_keys(section: Any = Recipe, prefix: str = "") -> Iterator[str]:
    for name, kind in _fields(section).items():
        yield prefix + name
        yield from all_keys(kind, f"{prefix}{name}.")


def checked_keys(raw: dict[Any, Any], origin: str, section: Any = Recipe, prefix: str = "") -> dict[str, Any]:
    """`raw` without its empty sections."""
    fields, checked = _fields(section), {}
    for name, value in raw.items():
        key = f"{prefix}{name}"
        if name not in fields:
            raise UserError(f"{origin}: unknown key {_whole_key(key, value)}; did you mean {_nearest(key, value)}?")
        if _fields(fields[name]):
            if value is not None and not isinstance(value, dict):
                raise UserError(f"{origin}: {key} is a section with the keys {', '.join(_fields(fields[name]))}")
            value = checked_keys(value or {}, origin, fields[name], f"{key}.")
        elif isinstance(value, bool) and bool not in (
            fields[name],
            *typing.get_args(fields[name]),
        ):  # pydantic would read it as 0 or 1
            raise UserError(f"{origin}: {key} cannot be {str(value).lower()}")
        checked[name] = value
    return checked


def _whole_key(key: str, value: Any) -> str:
    while isinstance(value, dict) and len(value) == 1:
        ((name, value),) = value.items()
        key = f"{key}.{name}"
    return key


def _nearest(key: str, value: Any) -> str:
    """The right name in the wrong section counts for as much as a slip in spelling."""
    key = _whole_key(key, value)

    def similarity(candidate: str) -> float:
        pairs = ((key, candidate), (key.rpartition(".")[2], candidate.rpartition(".")[2]))
        return sum(difflib.SequenceMatcher(None, a.lower(), b.lower()).ratio() for a, b in pairs)

    scores = {candidate: similarity(candidate) for candidate in (*all_keys(), "base")}
    return " or ".join(candidate for candidate, score in scores.items() if score == max(scores.values()))


def describe(error: ValidationError) -> str:
    problems: dict[str, str] = {}
    for problem in error.errors():
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"]).lstrip(".")
        if any(known.startswith(f"{key}[") for known in problems):  # a list that is short of its bad items
            continue
        if problem["type"] == "missing":
            problems[key] = f"{key} is required"
        elif problem["type"] == "value_error":
            problems[key] = f"{key}: {problem['ctx']['error']}"
        else:
            message = problem["msg"].replace("Input should", "should").replace("a valid tuple", "a list")
            problems[key] = f"{key}: {message}, not {problem['input']!r}"
    return "; ".join(problems.values())
