"""The real trainer on the first rank of a job that does not exist: its start, one step, and its snapshot.

torch's fake process group stands in for the other ranks, and floats have shapes but no values. So no kernel runs, no
weight is drawn, and no tensor is written. It changes the process for good.
"""

import contextlib
import io
import tempfile
import time
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from torch import Tensor

from benchmarks.context.resident import return_freed_memory
from ssm_megatron import platforms
from ssm_megatron_launch.job.preflight import plan_job
from ssm_megatron_launch.planning.estimate import estimate
from ssm_megatron_launch.planning.meter import Meter
from ssm_megatron_launch.recipes import Recipe, load_recipe
from ssm_megatron_launch.train import state
from ssm_megatron_launch.train.loop import train
from ssm_megatron_launch.train.saving import Saver
from ssm_megatron_launch.train.trainer import Trainer
from ssm_megatron_patches.devices.meta import adapt_to_meta

_ATEN = torch.ops.aten
_COMMON = (
    "data={path: 'builtin:python-stdlib', tokenizer: bytes, validation_fraction: 0}",
    "training={steps: 1, warmup_fraction: 0}",
    "kernels={transformer_engine: false, tuning: false}",
    "speed={fused_loss: false, fused_activation: false}",  # which need a compiler
)


class Case(NamedTuple):
    recipe: str
    overrides: tuple[str, ...]
    micro_batches: int = 1  # of each replica


class Costs(NamedTuple):
    device_bytes: int  # of tensors, at the step's peak
    planned_bytes: int
    resident_bytes: int  # the process's peak
    saved_bytes: int  # copied to the host for a save in the background
    start_sent: int
    step_sent: int
    start_seconds: float
    step_seconds: float


class _Device(Meter):
    """Puts every new float on the meta device. One that is read there is 1."""

    saved = 0

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        first: Any = arguments[0] if arguments else None
        is_blank, options = isinstance(first, Tensor) and first.is_meta, options or {}
        if is_blank and operator is _ATEN._local_scalar_dense.default:
            return torch.ones((), dtype=first.dtype).item()
        if is_blank and operator is _ATEN._to_copy.default and options.get("device") == torch.device("cpu"):
            if self.part != "save":
                return torch.ones(first.shape, dtype=options.get("dtype") or first.dtype)
            self.saved += first.nbytes
            return torch.empty_like(first)
        if operator is _ATEN.empty.memory_format and (options.get("dtype") or torch.float32).is_floating_point:
            options = options | {"device": torch.device("meta")}
        return super().__torch_dispatch__(operator, types, arguments, options)


def simulate(case: Case, ranks: int) -> Costs:
    meta, device, times = platforms.META, _Device("start"), {}
    dist.Backend.backend_capability["fake"].append("meta")
    return_freed_memory()  # or the routers' integers leave gigabytes of holes in the heap
    take_step = Trainer.step

    def step(trainer: Trainer, *arguments: Any) -> Any:
        times["step"], device.part, device.peak = time.process_time(), "step", 0
        figures = take_step(trainer, *arguments)
        times["end"], device.part, times["peak"] = time.process_time(), "after", device.peak
        return figures

    def save(saver: Saver, step: int) -> None:
        device.part = "save"
        state.snapshot(saver._trainer, copy=True)

    replacements: list[Any] = [(platforms, "ALL", (meta,)), (Trainer, "step", step), (Saver, "save", save)]
    replacements += [(meta, "is_available", lambda: True), (meta, "device_count", lambda: ranks)]
    for owner, name, value in replacements:
        setattr(owner, name, value)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        recipe = _recipe(case, ranks, folder)
        times["start"] = time.process_time()
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
        job = plan_job(recipe)
        with device:
            train(job)
        dist.destroy_process_group()
    resident = platforms.CPU.memory(torch.device("cpu")).peak
    with adapt_to_meta():
        planned = estimate(recipe, [0])[0].memory.total
    sent = device.sent["start"].total(), device.sent["step"].total()
    seconds = times["step"] - times["start"], times["end"] - times["step"]
    return Costs(int(times["peak"]), planned, resident, device.saved, *sent, *seconds)


def _recipe(case: Case, ranks: int, folder: str) -> Recipe:
    overrides = [*case.overrides, *_COMMON, f"output={folder}"]
    rows = load_recipe(case.recipe, [*overrides, f"training.global_batch_size={ranks * 2**10}"], ranks)
    batch = rows.parallel.data * rows.training.micro_batch_size * case.micro_batches
    return load_recipe(case.recipe, [*overrides, f"training.global_batch_size={batch}"], ranks)
