"""The layouts of a recipe that fit a number of devices, most promising first."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ssm_megatron.mixers.flops import training_flops
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.planning.estimate import Stage, estimate, micro_batch_count
from ssm_megatron_launch.recipes import Recipe
from ssm_megatron_launch.recipes.layout import check_layout, vocab_size

USABLE = 0.9  # of a device's memory. The rest is for the runtime, the collectives and the allocator's gaps
_AXES = ("tensor", "context", "pipeline", "data")

# The machine by which layouts are ranked.
_NODE = 8  # devices
_FLOPS_FOR_A_BYTE = {"within a node": 2_000, "between nodes": 10_000}  # 400 TFLOP/s, against 200 and 40 GB/s
_LAUNCH_BOUND_TOKENS = 512  # a micro-batch costs as much as so many more tokens on each rank


class Layout(NamedTuple):
    recipe: Recipe
    memory: int  # bytes, on the fullest rank
    cost: float  # a step's time, over that of its arithmetic alone

    @property
    def overrides(self) -> list[str]:
        parallel, training = self.recipe.parallel, self.recipe.training
        settings = {f"parallel.{key}": getattr(parallel, key) for key in _AXES}
        settings |= {"parallel.sequence": parallel.sequence, "training.recompute": training.recompute}
        settings |= {"training.micro_batch_size": training.micro_batch_size}
        return [f"{key}={str(value).lower()}" for key, value in settings.items()]


def fits(needed: int, memory: int | None) -> bool:
    return memory is None or needed <= USABLE * memory


def find_layouts(recipe: Recipe, devices: int, memory: int | None) -> list[Layout]:
    """For each legal set of sizes, its cheapest variant that fits, or else its smallest. Those that fit come first."""
    chosen = []
    for tensor, context, pipeline in itertools.product(_divisors(devices), repeat=3):
        data, spare = divmod(devices, tensor * context * pipeline)
        if not spare and (variants := list(_variants(recipe, tensor, context, pipeline, data))):
            chosen.append(_choose(variants, memory))
    return sorted(chosen, key=lambda layout: (0, layout.cost) if fits(layout.memory, memory) else (1, layout.memory))


def _variants(recipe: Recipe, *sizes: int) -> Iterator[Recipe]:
    """The recipe's micro-batch and its divisors, with sequence parallelism wherever that is legal."""
    axes = dict(zip(_AXES, sizes, strict=True))
    for rows, recompute in itertools.product(_divisors(recipe.training.micro_batch_size), (True, False)):
        training = {"micro_batch_size": rows, "recompute": recompute}
        for sequence in (True, False) if axes["tensor"] > 1 else (False,):
            with contextlib.suppress(UserError):
                check_layout(variant := recipe.replaced(parallel=axes | {"sequence": sequence}, training=training))
                yield variant
                break


def _choose(variants: list[Recipe], memory: int | None) -> Layout:
    layouts = []
    for variant in variants:
        # The last context rank attends to the most keys. One rank serves, since each takes a rehearsal.
        stages = estimate(variant, [variant.parallel.context - 1])
        layouts.append(Layout(variant, max(stage.memory.total for stage in stages), _cost(variant, stages)))
        if not fits(layouts[0].memory, memory):  # the first is the smallest
            return layouts[0]
    return min((layout for layout in layouts if fits(layout.memory, memory)), key=lambda layout: layout.cost)


def _cost(recipe: Recipe, stages: list[Stage]) -> float:
    parallel, training, length = recipe.parallel, recipe.training, recipe.data.sequence_length
    tokens = training.global_batch_size * length / parallel.ranks
    flops = tokens * training_flops(recipe.model, length, vocab_size(recipe))
    # Megatron numbers ranks along tensor, context, data and pipeline, so each group spans those before it.
    spans = {"tensor": parallel.tensor, "context": parallel.tensor * parallel.context}
    spans |= {"data": parallel.ranks // parallel.pipeline, "pipeline": parallel.ranks}
    prices = {axis: _FLOPS_FOR_A_BYTE["within a node" if n <= _NODE else "between nodes"] for axis, n in spans.items()}
    waiting = max(sum(getattr(stage.traffic, axis) * prices[axis] for axis in _AXES) for stage in stages) / flops
    local_tokens = training.micro_batch_size * length / (parallel.context * parallel.tensor)
    working = (4 / 3 if training.recompute else 1) * (1 + _LAUNCH_BOUND_TOKENS / local_tokens)
    return (working + waiting) * (1 + (parallel.pipeline - 1) / micro_batch_count(recipe))


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
