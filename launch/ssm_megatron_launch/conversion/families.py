"""Which family a config belongs to, and which can express a model."""

from typing import Any

from ssm_megatron.convert.families import FAMILIES
from ssm_megatron.convert.family import Config, Family
from ssm_megatron.convert.settings import check_same, resolved
from ssm_megatron.settings.keys import validated
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.recipes.sections.model import Model, Prediction

_EXPORTED = {name: family for name, family in FAMILIES.items() if family.architecture}
_OF_WRAPPERS = {family.wrapper: name for name, family in FAMILIES.items() if family.wrapper}
_IN_ANY_FAMILY = ("bos_token_id", "eos_token_id", "pad_token_id", "max_position_embeddings")


def _own_name(name: Any) -> Any:
    """The name of a model of text and images stands for the family of its text model."""
    return _OF_WRAPPERS.get(name, name) if isinstance(name, str) else name


def family_of(config: Config, name: str | None) -> Family:
    name, told = _own_name(name), _own_name(config.get("model_type"))
    # Two families may have the same tensors and other mathematics.
    if name in FAMILIES and told != name and isinstance(told, str) and told in FAMILIES:
        raise UserError(f"its model_type is {told}, so it cannot be read as {name}")
    name = name or told
    if name is None:
        name = next((family.name for family in FAMILIES.values() if family.marker in config), None)
    if not isinstance(name, str) or name not in FAMILIES:
        problem = "it has no model_type; name its family" if name is None else f"there is no family {name!r}"
        raise UserError(f"{problem}. The families are {', '.join(FAMILIES)}")
    return FAMILIES[name]


def model_from(family: Family, config: Config) -> Model:
    model = validated(Model, family.read(config), prefix="it does not describe a valid model: ")
    if model.vocab_size is None:
        raise UserError("vocab_size is missing")
    return model


def with_prediction_of(family: Family, model: Model) -> Model:
    """With the one depth of multi-token prediction that the family can store, or else with none."""
    layers = family.prediction_layers(model.layers)
    fits = layers and set(layers) <= set(model.layers)
    return model.model_copy(update={"prediction": Prediction(layers=layers) if fits else None})


def family_for_export(model: Model, origin: dict[str, Any], name: str | None) -> tuple[Family, dict[str, Any]]:
    """With its config. The model's own family is tried first."""
    name = _own_name(name)
    if name is not None and name not in _EXPORTED:
        problem = f"{name} is for import only" if name in FAMILIES else f"there is no family {name!r}"
        raise UserError(f"{problem}. A model exports to {', '.join(_EXPORTED)}")
    lacking = {key: sorted(set(model.layers) - family.tensors.keys()) for key, family in _EXPORTED.items()}
    if name is not None and lacking[name]:
        raise UserError(f"{name} has no {' or '.join(lacking[name])} layers")
    names = [name] if name else sorted(_EXPORTED, key=lambda key: key != origin.get("family"))
    obstacles = []
    for family in (_EXPORTED[key] for key in names if not lacking[key]):
        try:
            return family, _config(family, model, origin)
        except UserError as error:
            obstacles.append(f"{family.name} {error}")
    none = f"none has all of its kinds of layer ({', '.join(dict.fromkeys(model.layers))})"
    raise UserError(obstacles[0] if name else f"no family of transformers fits: {'; '.join(obstacles) or none}")


def _config(family: Family, model: Model, origin: dict[str, Any]) -> dict[str, Any]:
    base, settings = origin.get("config", {}), resolved(model)
    if origin.get("family") != family.name:
        base = {key: base[key] for key in _IN_ANY_FAMILY if key in base}
    config = family.write(settings, base)
    # A family that cannot tie the embeddings gets a copy.
    check_same(settings, resolved(model_from(family, config)) | {"tie_embeddings": model.tie_embeddings})
    return config
