"""Settings that name layers and hold a section for each kind: a recipe's `model`, and a graft's."""

import functools
from collections.abc import Callable, Iterable
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    PydanticUserError,
    SerializerFunctionWrapHandler,
    ValidationError,
    WithJsonSchema,
    create_model,
    field_validator,
    model_serializer,
    model_validator,
)

from ssm_megatron.errors import SettingsError
from ssm_megatron.mixers.kind import LayerKind
from ssm_megatron.mixers.registry import BUILT_IN, kind_names, layer_kind
from ssm_megatron.settings.keys import Section


def _spelled(name: str) -> str:
    """Our own names may be typed in any case, like the other words that settings take."""
    return word if (word := name.strip().lower()) in BUILT_IN else name


LayerName = Annotated[str, AfterValidator(_spelled), WithJsonSchema({"enum": list(BUILT_IN), "type": "string"})]


class LayerSections(Section):
    """A subclass has the field `layers`, a list or mapping of `LayerName`s, and is given `with_layer_sections`.

    Our kinds' sections are fields. A plug-in's is an extra key, which is there only if it is given or used, so that
    what is installed changes neither the schema nor what is stored.
    """

    model_config = ConfigDict(extra="allow")
    unknown_key_note: ClassVar[str] = " If it is a kind of layer, its package is not installed."

    def settings_of(self, name: str) -> Any:
        """The defaults, for a kind that is neither used nor given."""
        return (vars(self) | self.plug_in_sections).get(name) or layer_kind(name).settings()

    @property
    def sections_given(self) -> set[str]:
        return self.model_fields_set & {*BUILT_IN, *self.plug_in_sections}

    @property
    def plug_in_sections(self) -> dict[str, Any]:
        assert self.model_extra is not None
        return self.model_extra

    @classmethod
    def fields_for(cls, raw: dict[Any, Any]) -> dict[str, Any]:
        fields, kinds = super().fields_for(raw), [*kind_names(), *_names_in(raw.get("layers"))]
        return fields | {name: layer_kind(name).settings for name in raw if name not in fields and name in kinds}

    @field_validator("layers", check_fields=False)
    @classmethod
    def _check_kinds(cls, layers: Any) -> Any:
        """Refuses only the first bad name, which a deep model repeats, and at its own line."""
        for index, name in layers.items() if isinstance(layers, dict) else enumerate(layers):
            try:
                if layer_kind(name).name in cls.model_fields.keys() - BUILT_IN.keys():
                    raise ValueError(f"the plug-in {name!r} has the name of another key here; rename its entry point")
            except ValueError as error:
                key = str(index) if isinstance(layers, dict) else index  # a number would be read as a list's index
                problem: Any = {"type": "value_error", "loc": (key,), "input": name, "ctx": {"error": error}}
                raise ValidationError.from_exception_data("layers", [problem]) from None
        return layers

    @model_validator(mode="after")
    def _read_plug_in_sections(self) -> Self:
        used = [name for name in _names_in(vars(self)["layers"]) if name not in BUILT_IN]
        for name, raw in (dict.fromkeys(used) | self.plug_in_sections).items():
            holder = _holder(layer_kind(name)).model_validate({name: {} if raw is None else raw})
            self.plug_in_sections[name] = holder.section
        return self

    @model_serializer(mode="wrap")
    def _write_plug_in_sections(self, write: SerializerFunctionWrapHandler) -> Any:
        """As plain data, since a plug-in's settings may hold such values as enums and paths."""
        written = write(self)
        for name in written.keys() & self.plug_in_sections.keys():
            holder = _holder(layer_kind(name)).model_construct(section=self.plug_in_sections[name])
            written[name] = holder.model_dump(mode="json")["section"]
        return written


_Sections = TypeVar("_Sections", bound=type[LayerSections])


def with_layer_sections(kinds: Iterable[LayerKind]) -> Callable[[_Sections], _Sections]:
    """A class decorator that adds a field for each kind, after the class's own."""
    fields: dict[str, Any] = {k.name: (k.settings, Field(k.settings(), description=k.description)) for k in kinds}

    def extended(cls: Any) -> Any:
        return create_model(cls.__name__, __base__=cls, __module__=cls.__module__, __doc__=cls.__doc__, **fields)

    return extended


class _Holder(Section):
    model_config = ConfigDict(ser_json_inf_nan="constants")


@functools.cache
def _holder(kind: LayerKind) -> Any:
    """A schema of this kind's section alone, whose errors name its keys in full."""
    try:
        return create_model(kind.name, __base__=_Holder, section=(kind.settings, Field(alias=kind.name)))
    except PydanticUserError as error:
        reason = error.message.partition(". ")[0]
        raise SettingsError(f"the settings of the layer kind {kind.name!r} must be plain data: {reason}") from error


def _names_in(layers: Any) -> list[str]:
    """Each once. `layers` may not have been validated yet."""
    names = layers.values() if isinstance(layers, dict) else layers if isinstance(layers, list | tuple) else ()
    return list(dict.fromkeys(name for name in names if isinstance(name, str)))
