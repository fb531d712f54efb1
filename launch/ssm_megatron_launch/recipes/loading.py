"""Reads a recipe: its bases first, then its own keys, then the command line's, each over the last."""

import importlib.resources
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.recipes.keys import checked_keys, describe
from ssm_megatron_launch.recipes.layout import check_layout, with_world_size
from ssm_megatron_launch.recipes.schema import Recipe

_SHIPPED = Path(str(importlib.resources.files("ssm_megatron_recipes")))


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.yaml"))


def load_recipe(name: str | Path, overrides: Sequence[str] = (), world_size: int | None = None) -> Recipe:
    """`name` is a path or a shipped recipe. `world_size`, that of a running job, sets `parallel.data`."""
    path = _locate(str(name), Path())
    raw = _merge({"output": f"runs/{path.stem}"}, _read_with_bases(path, ()))
    command_line: dict[str, Any] = {}
    for override in overrides:
        command_line = _merge(command_line, _parse_override(override))
    try:
        recipe = Recipe.model_validate(_merge(raw, command_line))
    except ValidationError as error:
        raise UserError(f"{name}: {describe(error)}") from None
    if world_size is not None:
        recipe = with_world_size(recipe, world_size, "data" in command_line.get("parallel", {}))
    check_layout(recipe)
    return recipe


def dump_recipe(recipe: Recipe) -> str:
    """Every key, so that the text keeps its meaning if a default changes."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = None, 120
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda data: True
    yaml.dump(recipe.model_dump(), text)
    return text.getvalue()


def _locate(name: str, folder: Path) -> Path:
    path = folder / os.path.expanduser(name)
    if os.path.isfile(path):
        return path
    if name in shipped_recipes():
        return _SHIPPED / f"{name}.yaml"
    raise UserError(f"no recipe file {path}, and no shipped recipe {name!r}; those are {', '.join(shipped_recipes())}")


def _read_with_bases(path: Path, derived: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in derived:
        raise UserError(f"{path} is its own base: {' -> '.join(p.name for p in (*derived, path))}")
    try:
        raw = _parse(path.read_bytes(), str(path))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if not isinstance(raw, dict):
        raise UserError(f"{path}: a recipe is a mapping of keys such as model, data and training")
    base = raw.pop("base", None)
    own = checked_keys(raw, str(path))
    if base is None:
        return own
    return _merge(_read_with_bases(_locate(str(base), path.parent), (*derived, path.resolve())), own)


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)  # YAML 1.2: 3e-3 is a number, and `off` is a word
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and isinstance(text, bytes) else ""
        raise UserError(f"{origin}{line}: {error.problem}") from None
    except (YAMLError, ValueError) as error:
        raise UserError(f"{origin}: {str(error).splitlines()[0]}") from None


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"{override!r} is not of the form key=value, as in training.steps=100")
    if key == "base":
        raise UserError("base cannot be set on the command line; name that recipe instead")
    # Paths and layer patterns may hold characters that mean something to YAML.
    literal = key in (
        "output",
        "data.path",
        "data.tokenizer",
        "data.eod_token",
        "model.layers",
    ) and not text.startswith(("[", "{", '"', "'"))
    value: Any = text if literal else _parse(text, override)
    for name in reversed(key.split(".")):
        value = {name: value}
    return checked_keys(value, "command line")


def _merge(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both_sections = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both_sections else value
    return merged
