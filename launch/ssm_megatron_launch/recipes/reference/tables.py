"""A Markdown table for each section of a recipe."""

import re
from collections.abc import Iterator
from typing import Any

from ssm_megatron.settings.keys import is_list
from ssm_megatron_launch.recipes.reference.entries import REQUIRED, Entry, entries
from ssm_megatron_launch.recipes.schema import RecipeFile

_SET_BY_THE_LOADER = {"output": "`runs/<recipe's name>`"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def key_tables() -> str:
    text = "\n\n".join(["## Top level", *_blocks(RecipeFile, "")]) + "\n"
    return re.sub(r"\]\((?=[\w/-]+\.md)", "](../", text)  # the docstrings' links start from docs/


def _blocks(section: Any, prefix: str) -> Iterator[str]:
    found = sorted(entries(section), key=lambda entry: entry.name != "base")
    rows = [_row(entry, prefix) for entry in found if not entry.section or is_list(entry.annotation)]
    yield "\n".join(["| Key | Takes | Default | Meaning |", "| --- | --- | --- | --- |", *rows])
    for entry in (entry for entry in found if entry.section):
        key = prefix + entry.name
        yield f"{'#' * (2 + key.count('.'))} `{key}`"
        yield "An item of the list may be a mapping of these keys." if is_list(entry.annotation) else entry.description
        yield from _blocks(entry.section, f"{key}.")


def _row(entry: Entry, prefix: str) -> str:
    takes = "text or list" if entry.section else _takes(entry.json_type())
    default = _SET_BY_THE_LOADER.get(prefix + entry.name) or _spelled(entry.default)
    return f"| `{entry.name}` | {takes} | {default} | {entry.description} |"


def _takes(kind: dict[str, Any]) -> str:
    if "anyOf" in kind:
        members = [_takes(member) for member in kind["anyOf"] if member.get("type") != "null"]
        return " or ".join("a list of those" if text == f"list of {members[0]}" else text for text in members)
    if "const" in kind or "enum" in kind:
        return ", ".join(map(_spelled, kind.get("enum") or [kind["const"]]))
    if "prefixItems" in kind:
        return f"pair of {_takes(kind['prefixItems'][0])}"
    if kind["type"] == "array":
        return f"list of {_takes(kind['items'])}"
    bounds = ", ".join(f"{sign} {_spelled(kind[name])}" for name, sign in _BOUNDS.items() if name in kind)
    return f"{'text' if kind['type'] == 'string' else kind['type']} {bounds}".strip()


def _spelled(value: Any) -> str:
    if value is REQUIRED:
        return "required"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, tuple):
        return f"[{', '.join(map(_spelled, value))}]"
    if isinstance(value, str):
        return f"`{value}`"
    return re.sub(r"\.0$|(?<=e-)0", "", str(value))
