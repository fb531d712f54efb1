"""Everything that `plan` says of a recipe, in the form that `--json` prints."""

from typing import Any

from ssm_megatron.mixers.flops import training_flops
from ssm_megatron_launch.planning.estimate import Stage, estimate, micro_batch_count
from ssm_megatron_launch.planning.layouts import Layout, find_layouts, fits
from ssm_megatron_launch.planning.rehearsal import rehearsed_backend, whole_parameters
from ssm_megatron_launch.recipes import Recipe
from ssm_megatron_launch.recipes.layout import vocab_size
from ssm_megatron_patches.devices.meta import adapt_to_meta

_VERSION = 1


def make_plan(recipe: Recipe, devices: int | None = None, memory: int | None = None) -> dict[str, Any]:
    """`memory` is in bytes. With it alone, layouts are sought for the recipe's own number of ranks."""
    with adapt_to_meta():
        plan = {"version": _VERSION, "parameters": whole_parameters(recipe), **_settings(recipe), **_work(recipe)}
        stored, recomputed = (estimate(recipe.replaced(training={"recompute": on})) for on in (False, True))
        plan["stages"] = [
            {"parameters": own.parameters, "without_recompute": _bytes(own), "with_recompute": _bytes(other)}
            for own, other in zip(stored, recomputed, strict=True)
        ]
        plan["memory"] = max(stage.memory.total for stage in (recomputed if recipe.training.recompute else stored))
        if devices is None and memory is None:
            return plan
        devices = devices or recipe.parallel.ranks
        layouts = find_layouts(recipe, devices, memory)
    return plan | {
        "devices": devices,
        "device_memory": memory,
        "layouts": [_layout(layout) for layout in layouts if fits(layout.memory, memory)],
        "too_large": [_layout(layout) for layout in layouts if not fits(layout.memory, memory)],
    }


def _settings(recipe: Recipe) -> dict[str, Any]:
    return {
        **recipe.parallel.model_dump(include={"tensor", "context", "pipeline", "data", "sequence"}),
        **recipe.training.model_dump(include={"micro_batch_size", "recompute"}),
    }


def _work(recipe: Recipe) -> dict[str, Any]:
    length, training = recipe.data.sequence_length, recipe.training
    tokens = {"step": training.global_batch_size * length, "run": training.global_batch_size * length * training.steps}
    flops = training_flops(recipe.model, length, vocab_size(recipe))
    return {
        "backend": rehearsed_backend(recipe),
        "micro_batches": micro_batch_count(recipe),
        "tokens": tokens,
        "flops": {"token": flops} | {span: count * flops for span, count in tokens.items()},
    }


def _bytes(stage: Stage) -> dict[str, Any]:
    return {"memory": stage.memory._asdict() | {"total": stage.memory.total}, "traffic": stage.traffic._asdict()}


def _layout(layout: Layout) -> dict[str, Any]:
    return _settings(layout.recipe) | {"memory": layout.memory, "cost": layout.cost, "overrides": layout.overrides}
