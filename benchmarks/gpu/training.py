"""Tokens a second and model FLOP utilisation of whole steps: forward, backward, clipping and Adam."""

import math
import statistics
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch

from benchmarks.figures import Figure
from benchmarks.gpu.device import Device
from benchmarks.gpu.shapes import Shape

if TYPE_CHECKING:
    from ssm_megatron_launch.recipes import Recipe


def with_trainer(device: Device, name: str, case: str, shape: Shape, length: int, rows: int) -> Iterator[Figure]:
    if device.type == "meta":  # nothing is tuned, so the first step compiles quickly enough
        return
    from ssm_megatron_launch.job.device import join_job
    from ssm_megatron_launch.job.groups import megatron_groups
    from ssm_megatron_launch.train.trainer import Trainer

    recipe = recipe_of(shape, length, rows)
    texts = torch.randint(shape.vocab_size, ((device.rounds + 1) * rows, length + 1))
    samples = [{"tokens": text[:-1], "labels": text[1:], "loss_mask": torch.ones(length)} for text in texts]
    join_job()
    with megatron_groups(recipe):
        trainer = Trainer(recipe)
        seconds = _seconds(device, lambda step: trainer.step(step, samples)["loss"])
    torch.distributed.destroy_process_group()
    yield from _figures(device, name, case, shape, length, rows * length / seconds)


def recipe_of(shape: Shape, length: int, rows: int) -> "Recipe":
    """The shipped recipe, cut to the shape's layers, on one device."""
    from ssm_megatron_launch.recipes import load_recipe

    settings = ["parallel.tensor=1", "parallel.sequence=false", "kernels.backend=triton", "training.precision=bf16"]
    settings += ["data.path=unused", "data.tokenizer=bytes", f"data.sequence_length={length}"]
    recipe = load_recipe(shape.recipe, [*settings, "training.micro_batch_size=1", f"training.global_batch_size={rows}"])
    cut = {"layers": recipe.model.layers[: len(shape.layers)], "vocab_size": shape.vocab_size}
    return recipe.model_copy(update={"model": recipe.model.model_copy(update=cut)})


def _seconds(device: Device, step: Callable[[int], float]) -> float:
    """The median, after a first step that compiles and allocates."""
    times = []
    for number in range(1, device.rounds + 2):
        start, loss = device.stamp(), step(number)
        times.append(device.milliseconds(start, device.stamp()) / 1e3)
        if not math.isfinite(loss):
            raise ArithmeticError(f"the loss of step {number} is {loss}")
    return statistics.median(times[1:])


def _figures(device: Device, name: str, case: str, shape: Shape, length: int, rate: float) -> Iterator[Figure]:
    from ssm_megatron.mixers.flops import training_flops
    from ssm_megatron.platforms import CUDA

    note = f"the first {len(shape.layers)} of {shape.depth} layers"
    yield Figure(name, case, "tokens/s", rate, note=note)
    achieved, peak = rate * training_flops(shape, length) / 1e12, CUDA.peak_flops(device.name())
    bound = f"{device.name()}, peak" if peak else ""
    yield Figure(
        f"{name}, model FLOPs", case, "TFLOP/s", achieved, bound, peak and peak / 1e12, "ours/theirs", note=note
    )
