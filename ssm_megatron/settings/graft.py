"""The settings of a graft onto existing Megatron code. docs/grafting.md describes them."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

from pydantic import NonNegativeInt, PrivateAttr, ValidationError

from ssm_megatron.errors import SettingsError
from ssm_megatron.mixers import HyenaConfig, Mamba1Config, Mamba2Config
from ssm_megatron.ops.backends import BackendName, NpuOptions
from ssm_megatron.parallel.layouts import LayoutName
from ssm_megatron.settings.keys import Section, checked_keys, describe
from ssm_megatron.settings.locations import Locations
from ssm_megatron.settings.reading import Settings, read_settings

MixerName = Literal["mamba1", "mamba2", "hyena"]
# Letters that no version of Megatron has taken.
MIXER_LETTERS: dict[str, MixerName] = {"S": "mamba1", "Y": "hyena"}
_NEED_GRAFT = ("layers", "context_layout", "packed_context_layout", "seed", "mamba1", "mamba2", "hyena")


class GraftSettings(Section):
    version: Literal[1] = 1
    backend: BackendName = "auto"
    npu: NpuOptions = NpuOptions()
    apex_adam: bool | None = None
    graft: bool = True
    drop_ins: Literal["auto", "always", "never"] = "auto"
    on_clash: Literal["warn", "error"] = "warn"
    layers: dict[NonNegativeInt, MixerName] = {}  # noqa: RUF012
    context_layout: Literal["zigzag", "contiguous"] | None = None
    packed_context_layout: LayoutName | None = None
    seed: NonNegativeInt | None = None
    mamba1: Mamba1Config = Mamba1Config()
    mamba2: Mamba2Config = Mamba2Config()
    hyena: HyenaConfig = HyenaConfig()

    _mamba2_given: frozenset[str] = PrivateAttr(frozenset())

    @property
    def mamba2_overrides(self) -> dict[str, Any]:
        """Megatron has its own Mamba-2 settings, and only those given here replace them."""
        return {name: getattr(self.mamba2, name) for name in sorted(self._mamba2_given)}

    def with_defaults(self, raw: dict[str, Any]) -> "GraftSettings":
        """These settings, and `raw` for those that were not given."""
        given = {name: getattr(self, name) for name in self.model_fields_set - {"mamba2"}}
        return graft_settings(raw, given | {"mamba2": self.mamba2_overrides})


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
    if not settings.graft and (unused := [key for key in _NEED_GRAFT if raw.get(key) not in (None, {})]):
        raise SettingsError(locations.at("graft", f"with graft false, {', '.join(unused)} would have no effect"))
    settings._mamba2_given = frozenset(raw.get("mamba2", ()))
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
