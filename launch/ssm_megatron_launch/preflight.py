"""Everything that can be checked, or prepared, before a rank starts."""

import os
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from ssm_megatron import backends
from ssm_megatron.backends.interface import Request
from ssm_megatron.mixers import HyenaConfig
from ssm_megatron_launch.data.corpus import Corpus, find_corpora
from ssm_megatron_launch.device import device_type
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.recipes import Recipe
from ssm_megatron_launch.recipes.layout import vocab_size
from ssm_megatron_launch.run_folder import RunFolder


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    backend: str
    corpora: list[Corpus]
    folder: RunFolder
    start: int  # steps already done


def plan_job(recipe: Recipe) -> Job:
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", recipe.parallel.ranks))
    if device_type() == "cuda" and local_ranks > torch.cuda.device_count():
        raise UserError(
            f"{local_ranks} ranks need as many GPUs, and this machine has {torch.cuda.device_count()}; "
            "use smaller parallel sizes, or set CUDA_VISIBLE_DEVICES= to train on the CPU"
        )
    if vocab_size(recipe) < (needed := recipe.data.load_tokenizer().vocab_size):
        raise UserError(f"model.vocab_size={vocab_size(recipe)} is below the tokenizer's {needed}")
    if recipe.kernels.transformer_engine and not (device_type() == "cuda" and find_spec("transformer_engine")):
        raise UserError("kernels.transformer_engine is true, but it is not installed or there is no GPU")
    state_size = max(map(_state_size, recipe.model.layer_settings()))
    try:
        backend = backends.resolve(
            recipe.kernels.backend, Request("this model", device_type(), frozenset(), state_size)
        )
    except backends.BackendError as error:
        raise UserError(f"kernels.backend: {error}") from None
    corpora = find_corpora(recipe.data)
    folder = RunFolder(recipe, corpora)
    return Job(recipe, backend, corpora, folder, folder.resume_step())


def _state_size(settings: object) -> int:
    if isinstance(settings, HyenaConfig):
        return settings.modal.modes if settings.filter == "modal" and not settings.modal.truncate else 0
    return getattr(settings, "state_size", 0)
