"""The JSON Schema of a recipe file. It requires no key, since a base or the command line may give any of them."""

import re
from typing import Any

from ssm_megatron.mixers.registry import BUILT_IN, LETTERS
from ssm_megatron.settings.keys import is_list
from ssm_megatron_launch.recipes.reference.entries import REQUIRED, Entry, entries
from ssm_megatron_launch.recipes.schema import RecipeFile

Schema = dict[str, Any]
_TYPED_NUMBER = r"^([-+]?[0-9.][0-9_,. eE+-]*(%|[KMG]i)?|inf)$"  # an editor reads 10_000 as text


def json_schema() -> Schema:
    draft = "http://json-schema.org/draft-07/schema#"  # the one that all editors read
    return {"$schema": draft, "title": "ssm-megatron recipe", **_section(RecipeFile, ""), "type": "object"}


def _section(section: Any, prefix: str) -> Schema:
    properties = {entry.name: _key(entry, prefix + entry.name) for entry in entries(section)}
    closed = {"type": ["object", "null"], "additionalProperties": False, "properties": properties}
    if prefix != "model.":
        return closed
    # The schema knows no plug-in, so it allows other sections where the layers name a kind that is not ours.
    other_kind = {"type": "array", "contains": {"not": {"enum": list(BUILT_IN)}}}
    return closed | {
        "additionalProperties": {"type": ["object", "null"]},
        "if": {"required": ["layers"], "properties": {"layers": other_kind}},
        "else": {"propertyNames": {"enum": list(properties)}},
    }


def _key(entry: Entry, key: str) -> Schema:
    described = {"description": re.sub(r"\[([^]]+)\]\(([^)]+)\)", r"\1 (docs/\2)", entry.description)}
    if entry.section and not is_list(entry.annotation):
        return described | _section(entry.section, f"{key}.")
    if entry.default is not REQUIRED:
        described["default"] = entry.default
    return described | _with_shorthands(entry, key)


def _with_shorthands(entry: Entry, key: str) -> Schema:
    """What the schema's validators expand."""
    if key == "data.path":
        source = _section(entry.section, f"{key}.") | {"type": "object", "required": ["path"]}
        path, weight = {"type": "string", "minLength": 1}, {"type": "number", "exclusiveMinimum": 0}
        return {"anyOf": [path, source, {"type": "array", "minItems": 1, "items": {"anyOf": [path, source, weight]}}]}
    kind = _for_editors(entry.json_type())
    if key == "model.layers":
        letters = "".join(sorted(LETTERS, key=lambda letter: letter == "-"))
        names = kind | {"items": {"anyOf": [kind["items"], {"type": "string"}]}}  # editors suggest the first
        return {"anyOf": [names, {"type": "string", "pattern": f"^[{letters}]+$"}]}
    if key == "monitoring.profile_steps":
        return {"anyOf": [kind, kind["items"], {"type": "null"}]}
    return kind


def _for_editors(kind: Schema) -> Schema:
    kind = dict(kind)
    if "prefixItems" in kind:  # of a later draft; the items of each pair here are alike
        kind["items"] = kind.pop("prefixItems")[0]
    if "items" in kind:
        kind["items"] = _for_editors(kind["items"])
    if "anyOf" in kind:
        kind["anyOf"] = [_for_editors(member) for member in kind["anyOf"]]
    if kind.get("type") in ("integer", "number") and "const" not in kind:
        kind |= {"type": [kind["type"], "string"], "pattern": _TYPED_NUMBER}
    return kind
