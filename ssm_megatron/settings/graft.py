"""The settings of a graft onto existing Megatron code. docs/grafting.md describes them."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, NonNegativeInt, PrivateAttr, ValidationError

from ssm_megatron.errors import SettingsError
from ssm_megatron.mixers.registry import BUILT_IN, LETTERS, layer_kind
from ssm_megatron.ops.backends import Backend, BackendName, NpuOptions
from ssm_megatron.parallel.layouts import LayoutName
from ssm_megatron.settings.keys import checked_keys, describe
from ssm_megatron.settings.layers import LayerName, LayerSections, with_layer_sections
from ssm_megatron.settings.locations import Locations
from ssm_megatron.settings.reading import Settings, read_settings

STOCK_KIND, DELTA_KIND = LETTERS["M"], LETTERS["G"]  # of the mixers that stock Megatron has too
_NEED_GRAFT = ("layers", "context_layout", "packed_context_layout", "seed")


def _check_mixer(name: str) -> str:
    if not layer_kind(name).is_graftable:
        raise ValueError(f"{name} is not a mixer, and only a mixer can be grafted")
    return name


@with_layer_sections(kind for kind in BUILT_IN.values() if kind.is_graftable)
class GraftSettings(LayerSections):
    version: Literal[1] = 1
    backend: BackendName = "auto"
    npu: NpuOptions = NpuOptions()
    apex_adam: bool | None = None
    graft: bool = True
    drop_ins: Literal["auto", "always", "never"] = "auto"
    on_clash: Literal["warn", "error"] = "warn"
    layers: dict[NonNegativeInt, Annotated[LayerName, AfterValidator(_check_mixer)]] = {}  # noqa: RUF012
    context_layout: Literal["zigzag", "contiguous"] | None = None
    packed_context_layout: LayoutName | None = None
    seed: NonNegativeInt | None = None

    _given: dict[str, Any] = PrivateAttr({})

    @property
    def selection(self) -> Backend:
        """Switches that are all at their defaults leave the process's in force."""
        return Backend(self.backend, None if self.npu == NpuOptions() else self.npu)

    def overrides(self, kind: str) -> dict[str, Any]:
        """Megatron has settings for its own mixers, and only the keys that were given here replace them."""
        return {key: getattr(self.settings_of(kind), key) for key in self._given.get(kind, ())}

    def given(self) -> dict[str, Any]:
        """Without the defaults, as a source for `graft_settings`."""
        return self._given


def graft_settings(*sources: dict[str, Any] | str | Path) -> GraftSettings:
    """From YAML files and mappings, each over the last."""
    merged = Settings({}, Locations())
    for source in sources:
        merged = merged.under(_checked(source))
    raw, locations = merged
    try:
        settings = GraftSettings.model_validate(raw)
    except ValidationError as error:
        raise SettingsError(describe(error, locations)) from None
    needs_graft = (*_NEED_GRAFT, *sorted(settings.sections_given))
    if not settings.graft and (unused := [key for key in needs_graft if raw.get(key) not in (None, {})]):
        raise SettingsError(locations.at("graft", f"with graft false, {', '.join(unused)} would have no effect"))
    settings._given = raw
    return settings


def _checked(source: dict[str, Any] | str | Path) -> Settings:
    if isinstance(source, dict):
        plain = {
            key: dataclasses.asdict(value) if dataclasses.is_dataclass(value) else value  # type: ignore[arg-type]
            for key, value in source.items()
        }
        raw, locations = Settings.all_at("graft settings", plain)
    else:
        raw, locations = read_settings(Path(source).expanduser())
    if not isinstance(raw or {}, dict):
        raise SettingsError(f"{source}: the settings are a mapping of keys such as backend, layers and mamba2")
    own = checked_keys(raw or {}, locations, GraftSettings)
    if isinstance(own.get("layers"), dict):  # a file's numbers must meet the command line's digits
        own["layers"] = {str(number): name for number, name in own["layers"].items()}
    return Settings(own, locations)
