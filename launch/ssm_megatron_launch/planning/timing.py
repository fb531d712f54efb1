"""A step's time, by arithmetic. Nothing overlaps, and a pipeline goes at the pace of its slowest rank.

Megatron numbers ranks along tensor, context, data and pipeline, and for experts along their tensor, expert and data.
"""

from collections.abc import Sequence

from ssm_megatron_launch.planning.estimate import Rank
from ssm_megatron_launch.planning.machine import BYTES_FOR_A_WEIGHT, Machine
from ssm_megatron_launch.recipes import Recipe
from ssm_megatron_launch.recipes.layout import micro_batch_count


def step_seconds(recipe: Recipe, ranks: Sequence[Rank], machine: Machine) -> float:
    count, passes = micro_batch_count(recipe), [_micro_batch_seconds(recipe, rank, machine) for rank in ranks]
    idle = (sum(passes) - max(passes)) / recipe.parallel.virtual_pipeline  # while the pipeline fills and drains
    return count * max(passes) + idle + max(_update_seconds(recipe, rank, machine) for rank in ranks)


def least_step_seconds(recipe: Recipe, flops: float, dense_parameters: int, machine: Machine) -> float:
    """A bound from below that needs no rehearsal. `flops` are a step's, and `dense_parameters` the whole model's."""
    parallel, count = recipe.parallel, micro_batch_count(recipe)
    layers = len(recipe.model.layers) / parallel.pipeline
    parameters = dense_parameters / (parallel.tensor * parallel.pipeline)
    working = _working_seconds(flops / (count * parallel.ranks), parameters, layers, machine)
    # Each layer sums its output, and its input's gradient, over the tensor-parallel ranks.
    hidden = (
        recipe.training.micro_batch_size * recipe.data.sequence_length * recipe.model.hidden_size / parallel.context
    )
    summed = 0 if "moe" in recipe.model.layers else 2 * 2 * 2 * hidden * layers * (1 - 1 / parallel.tensor)
    each = working + machine.ring_seconds(summed, parallel.tensor, 1)
    return (count + (parallel.pipeline - 1) / parallel.virtual_pipeline) * each


def _working_seconds(flops: float, parameters: float, layers: float, machine: Machine) -> float:
    on_device = flops / machine.flops + BYTES_FOR_A_WEIGHT * parameters / machine.memory_rate
    return max(on_device, layers * machine.layer_seconds)


def _micro_batch_seconds(recipe: Recipe, rank: Rank, machine: Machine) -> float:
    parallel, traffic = recipe.parallel, rank.traffic
    sending = (
        machine.ring_seconds(traffic.tensor, parallel.tensor, 1)
        + machine.scattered_seconds(traffic.context, parallel.context, parallel.tensor)
        + machine.scattered_seconds(traffic.expert, parallel.expert, parallel.expert_tensor)
        + machine.scattered_seconds(traffic.pipeline, parallel.pipeline, parallel.ranks // parallel.pipeline)
    )
    working = _working_seconds(rank.work.flops, rank.parameters, rank.work.layers, machine)
    return working + sending / micro_batch_count(recipe)


def _update_seconds(recipe: Recipe, rank: Rank, machine: Machine) -> float:
    parallel, work = recipe.parallel, rank.work
    return (
        machine.ring_seconds(rank.traffic.data - work.expert_data, parallel.data * parallel.context, parallel.tensor)
        + machine.ring_seconds(work.expert_data, parallel.expert_data, parallel.expert * parallel.expert_tensor)
        + machine.scattered_seconds(rank.traffic.muon, parallel.ranks // parallel.pipeline, 1)
        + work.update_flops / machine.flops
        + 2 * rank.memory.optimizer / machine.memory_rate
    )
