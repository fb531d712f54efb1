"""Wraps the constructors of Megatron's models, so that they build our mixers."""

import contextvars
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from megatron.core.extensions import transformer_engine as engine
from megatron.core.optimizer import ParamKey
from megatron.core.transformer.spec_utils import ModuleSpec

from ssm_megatron.mcore import versions
from ssm_megatron.mcore.graft.rewrite import Graft, has_gated_delta
from ssm_megatron.mcore.graft.stack import GraftPlanner, check_stack
from ssm_megatron.mcore.options import read_boundaries_once
from ssm_megatron.mcore.stack import Stack, build_stack
from ssm_megatron.mixers.registry import BUILT_IN, LETTERS
from ssm_megatron.settings.graft import DELTA_KIND, STOCK_KIND, GraftSettings, graft_settings
from ssm_megatron_patches import script, without_engine
from ssm_megatron_patches.declaration import Patch, PatchWarning

# The mixers for which this Megatron has no letter. It is shown its Mamba mixer's letter for them.
_NEW_LETTERS = {
    letter: name
    for letter, name in LETTERS.items()
    if BUILT_IN[name].is_graftable and letter not in versions.STOCK_LETTERS
}
_AS_STOCK = str.maketrans(dict.fromkeys(_NEW_LETTERS, BUILT_IN[STOCK_KIND].letter))
# From a model's constructor, which sees the whole pattern, to its stack's.
_lettered: contextvars.ContextVar[dict[int, str] | None] = contextvars.ContextVar("lettered", default=None)


def patches(settings: GraftSettings, words: Sequence[str]) -> list[Patch]:
    planner = GraftPlanner(graft_settings(), functools.partial(_graft_for, settings, words))
    unrelated = {"backend", "npu", "apex_adam", "drop_ins", "on_clash"}
    setting = settings.model_dump(exclude=unrelated), settings.overrides(STOCK_KIND), settings.overrides(DELTA_KIND)
    mixer = "megatron.core.ssm.mamba_mixer:MambaMixer"
    return [
        Patch(
            _constructor(versions.StockStack),
            functools.partial(_grafting_stack, planner),
            "the stack builds ssm_megatron's mixers in place of MambaMixer",
            signature="self, config, submodules, *, post_layer_norm, pg_collection",
            bypasses=(f"{mixer}.__init__", f"{mixer}.forward"),
            setting=setting,
        ),
        Patch(
            "megatron.core.transformer.spec_utils:build_module",
            functools.partial(_passing_settings, planner),
            "a spec from ssm_megatron is built with the patches' settings",
            signature="spec_or_module",
            setting=setting,
        ),
        Patch(
            _constructor(versions.StockModel),
            _reading_letters,
            "a hybrid pattern may have " + ", ".join(f"{letter} for {name}" for letter, name in _NEW_LETTERS.items()),
            signature="self, config, *, hybrid_override_pattern",
        ),
        Patch(
            "megatron.core.models.hybrid.layers.utils:is_valid_symbol",
            lambda valid: functools.wraps(valid)(lambda symbol, *a, **k: valid(symbol.translate(_AS_STOCK), *a, **k)),
            "Megatron's arguments check the pattern's letters before the model sees them",
            signature="layer_symbol",
            only_if="ARGUMENTS_CHECK_LETTERS",
        ),
        Patch(
            "megatron.core.models.gpt.gpt_model:GPTModel.__init__",
            functools.partial(_grafting_gpt, planner, settings),
            "GatedDeltaNet, and chosen attention layers, become ssm_megatron's mixers",
            signature="self, config, transformer_layer_spec",
            setting=setting,
        ),
        Patch(
            "megatron.core.transformer.transformer_config:TransformerConfig.__post_init__",
            _past_delta_limits,
            "it refuses parallel sizes that only the stock GatedDeltaNet cannot have",
            signature="self",
        ),
        *([] if engine.HAVE_TE else without_engine.patches(settings)),
        Patch(
            "megatron.core.optimizer:get_standard_config_overrides",
            _sparing_dynamics,
            "Megatron spares only vectors from weight decay, and the dynamics of some mixers are matrices",
            signature="config",
        ),
    ]


def _constructor(kind: type) -> str:
    return f"{kind.__module__}:{kind.__name__}.__init__"


def _graft_for(settings: GraftSettings, words: Sequence[str], config: Any, of_spec: GraftSettings) -> Graft:
    lettered = _lettered.get() or {}
    if twice := [index for index, name in settings.layers.items() if lettered.get(index, name) != name]:
        raise ValueError(f"the pattern and the setting `layers` name different mixers for layer {twice[0]}")
    used = {STOCK_KIND, DELTA_KIND, *lettered.values(), *settings.layers.values()}
    for unused in sorted(settings.sections_given - used):
        warnings.warn(f"there are {unused} settings, but no {unused} layer", PatchWarning, stacklevel=2)
    reconciled = script.reconciled(settings, words, config, of_spec)
    return Graft.of(config, graft_settings(reconciled.given(), {"layers": lettered}))


def _grafting_stack(planner: GraftPlanner, init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def wrapper(self: Any, config: Any, submodules: Any, *arguments: Any, **options: Any) -> None:
        if isinstance(self, Stack):  # it has a planner of its own
            init(self, config, submodules, *arguments, **options)
        else:
            build_stack(init, self, config, planner(config, submodules, options), *arguments)

    return wrapper


def _passing_settings(planner: GraftPlanner, build: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(build)
    def wrapper(spec_or_module: Any, *arguments: Any, **options: Any) -> Any:
        spec = spec_or_module
        if isinstance(spec, ModuleSpec) and isinstance(own := spec.params.get("planner"), GraftPlanner):
            params = spec.params | {"planner": GraftPlanner(own.settings, planner.graft_for)}
            spec = dataclasses.replace(spec, params=params)
        return build(spec, *arguments, **options)

    return wrapper


def _reading_letters(init: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(init)

    @functools.wraps(init)
    def wrapper(*arguments: Any, **options: Any) -> None:
        call = signature.bind(*arguments, **options)
        lettered: dict[int, str] = {}
        for given in (call.arguments, call.arguments.get("kwargs", {})):
            for name in filter(given.get, versions.PATTERN_ARGUMENTS):
                lettered |= _mixers_in(given[name])
                given[name] = given[name].translate(_AS_STOCK)
        token = _lettered.set(lettered)
        try:
            init(*call.args, **call.kwargs)
        finally:
            _lettered.reset(token)

    return wrapper


def _mixers_in(pattern: str) -> dict[int, str]:
    decoder, _, prediction = pattern.partition("/")
    if set(prediction) & _NEW_LETTERS.keys():
        refused = " or ".join(_NEW_LETTERS)
        raise ValueError(f"in the pattern {pattern}, the multi-token prediction layers cannot be {refused}")
    letters = decoder.replace("|", "")
    return {index: _NEW_LETTERS[letter] for index, letter in enumerate(letters) if letter in _NEW_LETTERS}


def _grafting_gpt(planner: GraftPlanner, settings: GraftSettings, init: Any) -> Callable[..., None]:
    @functools.wraps(init)
    def wrapper(self: Any, config: Any, transformer_layer_spec: Any, *arguments: Any, **options: Any) -> None:
        is_asked = settings.layers or settings.context_layout or settings.packed_context_layout
        if not (is_asked or has_gated_delta(config, transformer_layer_spec)):
            init(self, config, transformer_layer_spec, *arguments, **options)
            return
        graft = planner.graft_for(config, planner.settings)
        graft = dataclasses.replace(graft, mixer_options=graft.attention_options)  # all its layers share a layout
        if graft.layers:  # else checkpoints would stack each parameter over layers that no longer all have it
            config.hetereogenous_dist_checkpoint = True
        block = versions.block_submodules(config, transformer_layer_spec, options)
        if prediction := options.get("mtp_block_spec"):  # it repeats the last layer's spec, under numbers of its own
            options["mtp_block_spec"] = dataclasses.replace(graft, layers={}).rewritten(prediction)
        init(self, config, graft.rewritten(block), *arguments, **options)
        read_boundaries_once(self.decoder)
        check_stack(graft, self.decoder)

    return wrapper


def _past_delta_limits(check: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(check)
    def wrapper(self: Any) -> None:
        is_delta = self.experimental_attention_variant in versions.DELTA_VARIANTS
        shown = versions.past_delta_limits(self) if is_delta else {}
        given = {name: getattr(self, name) for name in shown}
        vars(self).update(shown)
        try:
            check(self)
        finally:
            vars(self).update(given)

    return wrapper


def _sparing_dynamics(standard: Callable[..., dict[Any, Any]]) -> Callable[..., dict[Any, Any]]:
    @functools.wraps(standard)
    def wrapper(*arguments: Any, **options: Any) -> dict[Any, Any]:
        return standard(*arguments, **options) | {ParamKey(attr="_no_weight_decay"): {"wd_mult": 0.0}}

    return wrapper
