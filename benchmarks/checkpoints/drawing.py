"""How many random values the building of a model draws, and how long it takes."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from megatron.core import tensor_parallel
from torch.utils._python_dispatch import TorchDispatchMode

from ssm_megatron.mixers.undrawn import drawing_only
from ssm_megatron_launch.job.groups import megatron_groups
from ssm_megatron_launch.job.model import model_of, transformer_config
from ssm_megatron_launch.recipes import load_recipe

_ON_ONE_RANK = ("parallel.tensor=1", "data={path: unused, tokenizer: bytes}")


class Draws(TorchDispatchMode):
    """Counts the values that come from any of torch's generators."""

    count = 0

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = operator(*arguments, **options or {})
        if torch.Tag.nondeterministic_seeded in operator.tags:
            self.count += result.numel()
        return result


class Building(NamedTuple):
    parameters: int
    drawn: int
    cpu_seconds: float


def building(name: str, overrides: Sequence[str], is_loaded: bool) -> Building:
    """On a rank. Weights that are not drawn are not touched, and so take no memory yet."""
    with megatron_groups(recipe := load_recipe(name, [*_ON_ONE_RANK, *overrides])):
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        start = time.process_time()
        with Draws() as draws, drawing_only(()) if is_loaded else contextlib.nullcontext():
            model = model_of(recipe, transformer_config(recipe))
        return Building(sum(p.numel() for p in model.parameters()), draws.count, time.process_time() - start)
