"""Everything that can be checked, or prepared, before a rank starts."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from typing import get_args

from ssm_megatron import apex, platforms
from ssm_megatron.mixers import HyenaConfig, Mamba1Config, Mamba2Config
from ssm_megatron.ops import dispatch
from ssm_megatron.ops.backends import choices
from ssm_megatron.ops.backends.interface import Request
from ssm_megatron_launch.checkpointing.run_folder import RunFolder, flat_keys
from ssm_megatron_launch.checkpointing.stored import StoredModel, open_stored
from ssm_megatron_launch.data.corpus import Corpus, find_corpora
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.job.switches import check_switches
from ssm_megatron_launch.monitoring import check_monitoring
from ssm_megatron_launch.recipes import Recipe
from ssm_megatron_launch.recipes.layout import check_vocabulary, vocab_size
from ssm_megatron_launch.recipes.schema import LayerName

# What continued training may change: no weight depends on these for its shape or its meaning.
_ADJUSTABLE = (
    *(".vocab_size", ".dropout", ".init_std", "_init_range", ".chunk_size", ".method", ".aux_loss_weight"),
    *(".rope_base", ".rope_interpolation", ".dt_limit"),
)
_OPERATORS = {Mamba2Config: "ssd", Mamba1Config: "selective_scan", HyenaConfig: "modal_conv"}


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    backend: str
    corpora: list[Corpus]
    folder: RunFolder
    start: int  # steps already done
    initial: StoredModel | None = None  # whose weights a new run starts from


def check_devices(local_ranks: int) -> None:
    platform = platforms.current()
    if platform.is_accelerator and local_ranks > platform.device_count():
        raise UserError(
            f"{local_ranks} ranks need as many {platform.noun}s, and this machine has {platform.device_count()}; "
            f"use smaller parallel sizes, or set {platform.visible_devices}= to run on the CPU"
        )


def plan_job(recipe: Recipe) -> Job:
    with recipe.citing():
        check_devices(int(os.environ.get("LOCAL_WORLD_SIZE", recipe.parallel.ranks)))
        backend = check_kernels(recipe, platforms.current())
        check_switches(recipe)
        check_monitoring(recipe)
        check_vocabulary(recipe)
        corpora = find_corpora(recipe.data, vocab_size(recipe))
        folder = RunFolder(recipe, corpora)
        start = folder.resume_step()
        initial = None if start or recipe.init_from is None else _initial_model(recipe, recipe.init_from)
        if initial is not None:
            folder.origin = initial.description.origin
        return Job(recipe, backend, corpora, folder, start, initial)


def _initial_model(recipe: Recipe, name: str) -> StoredModel:
    stored = open_stored(name)
    theirs, ours = (dict(flat_keys(model.model_dump(), "model.")) for model in (stored.description.model, recipe.model))
    unused = tuple(f"model.{kind}." for kind in get_args(LayerName) if kind not in recipe.model.layers)
    keys = [
        key for key in ours if ours[key] != theirs[key] and not key.startswith(unused) and not key.endswith(_ADJUSTABLE)
    ]
    changes = [f"{key} is {theirs[key]} there and {ours[key]} here" for key in keys]
    if vocab_size(recipe) < stored.vocab_size:
        changes.append(f"model.vocab_size is {stored.vocab_size} there and only {vocab_size(recipe)} here")
    if changes:
        raise UserError(f"init_from={name} is another model: {'; '.join(changes)}")
    return stored


def _state_size(settings: object) -> int:
    if isinstance(settings, HyenaConfig):
        return settings.modal.modes if settings.filter == "modal" and not settings.modal.truncate else 0
    return getattr(settings, "state_size", 0)


def check_kernels(recipe: Recipe, platform: platforms.Platform) -> str:
    """Returns the backend that will serve the model."""
    kernels = recipe.kernels
    choices.parse(kernels.tuning)
    if kernels.transformer_engine and not (platform is platforms.CUDA and find_spec("transformer_engine")):
        raise UserError("kernels.transformer_engine is true, but it is not installed or there is no GPU")
    for part, wanted in vars(kernels.apex).items():
        if wanted and (reason := apex.problem(part)):
            raise UserError(f"kernels.apex.{part} is true, but {reason}; leave it unset to train without it")

    layers = recipe.model.layer_settings()
    needs = {(_state_size(layer), _OPERATORS.get(type(layer), "gated_rms_norm")) for layer in layers}
    requests = [Request(name, platform.type, frozenset(), size) for size, name in sorted(needs, reverse=True)]
    with dispatch.npu_options(kernels.npu):
        try:
            chosen = [dispatch.resolve(kernels.backend, request) for request in requests]
        except dispatch.BackendError as error:
            working = [
                name for name in dispatch.CONCRETE if not any(dispatch.declines(name, request) for request in requests)
            ]
            raise UserError(f"kernels.backend: {error}. On this machine {' or '.join(working)} would work") from None
    return chosen[0]
