"""What `init_from` brings to a recipe. A run that has checkpoints takes it from its own, and needs no parent."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ssm_megatron.errors import SettingsError
from ssm_megatron.settings.locations import Location, Locations
from ssm_megatron.settings.reading import Settings, read_yaml
from ssm_megatron.storage.files import DamagedError
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.recipes.stored import open_stored, saved_steps

_NAMED_TOKENS = ("eod_token", "bos_token")  # they belong to a tokenizer, and mean nothing to another


class _Inheritance(NamedTuple):
    model: dict[str, Any]
    data: dict[str, Any]


def merge_sources(sources: Sequence[Settings]) -> Settings:
    """`init_from` brings its model and tokenizer: in place of those below, and under the keys given beside it."""
    needs_files = any(_asks_for_parent(own) or _has_lost_tokenizer(own) for own in sources)
    if needs_files and (held := _held_by_run(_last(sources, "output"), _last(sources, "init_from"))):
        return _merge_held(sources, held)
    merged, tokenizers = Settings({}, Locations()), dict[str, Any]()  # the one that each token came with
    for own in sources:
        if _asks_for_parent(own):
            inheritance = _of_parent(own)
            merged = _inherit(merged, inheritance, own)
            tokenizers |= {key: inheritance.data["tokenizer"] for key in _NAMED_TOKENS if key in inheritance.data}
        merged = merged.under(own)
        tokenizers = {key: name for key, name in tokenizers.items() if key not in own.values.get("data", {})}
    foreign = {key: None for key, name in tokenizers.items() if name != merged.values["data"]["tokenizer"]}
    return merged.under(Settings({"data": foreign}, Locations())) if foreign else merged


def is_same_parent(one: str | None, other: str | None) -> bool:
    """However the path is spelled. It need not exist."""
    if one is None or other is None:
        return one == other
    return os.path.realpath(os.path.expanduser(one)) == os.path.realpath(os.path.expanduser(other))


def _merge_held(sources: Sequence[Settings], held: _Inheritance) -> Settings:
    merged = Settings({}, Locations())
    for own in sources:
        merged = (_inherit(merged, held, own) if _asks_for_parent(own) else merged).under(own)
        if _has_lost_tokenizer(own):
            merged = merged.under(Settings({"data": {"tokenizer": held.data["tokenizer"]}}, Locations()))
    return merged


def _last(sources: Sequence[Settings], key: str) -> Any:
    return next((own.values[key] for own in reversed(sources) if key in own.values), None)


def _is_resolved(own: Settings) -> bool:
    """Such a recipe has every key, so a parent has nothing to add."""
    return {"layers", "hidden_size", "mamba2", "hyena"} <= own.values.get("model", {}).keys()


def _asks_for_parent(own: Settings) -> bool:
    return own.values.get("init_from") not in (None, "") and not _is_resolved(own)


def _has_lost_tokenizer(own: Settings) -> bool:
    """A resolved recipe names the file where it lay then: in the parent, or in a checkpoint since removed."""
    name = own.values.get("data", {}).get("tokenizer")
    return _is_resolved(own) and isinstance(name, str) and os.path.isabs(name) and not os.path.exists(name)


def _inherit(below: Settings, inheritance: _Inheritance, own: Settings) -> Settings:
    location = Location(own.locations.at("init_from", "init_from"))
    locations = Locations((dict.fromkeys(["model", *(f"data.{key}" for key in inheritance.data)], location),))
    return Settings(below.values | {"model": {}}, below.locations).under(Settings(inheritance._asdict(), locations))


def _of_parent(own: Settings) -> _Inheritance:
    try:
        description = open_stored(str(own.values["init_from"])).description
    except UserError as error:
        raise SettingsError(own.locations.at("init_from", f"init_from: {error}")) from None
    return _Inheritance(description.model.model_dump(), description.data_keys())


def _held_by_run(output: Any, parent: Any) -> _Inheritance | None:
    """None unless `output` has a checkpoint of a run that began from `parent`."""
    if output is None or not saved_steps(Path(os.path.expanduser(str(output)))):
        return None
    with contextlib.suppress(DamagedError):  # training says what to do about that
        stored = open_stored(str(output))
        recipe = read_yaml(stored.folder / "recipe.yaml")
        if is_same_parent(recipe["init_from"], None if parent is None else str(parent)):
            return _Inheritance(recipe["model"], stored.description.data_keys())
    return None
