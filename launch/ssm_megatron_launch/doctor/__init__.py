"""`ssm-megatron doctor`, and the part of it that a run on new hardware starts with."""

import os
from collections.abc import Sequence

import torch
import torch.distributed as dist

from ssm_megatron import platforms
from ssm_megatron.ops.backends import Backend, choices
from ssm_megatron_launch.doctor import machine
from ssm_megatron_launch.doctor.checks import check_collectives, check_operators
from ssm_megatron_launch.doctor.results import Outcome, outcome_table, worst_of_ranks
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.job.device import join_job, neighbourhood
from ssm_megatron_launch.job.kernel_options import checked_kernels, parse_switches
from ssm_megatron_launch.recipes.sections.numbers import DTYPES

__all__ = ["examine", "self_test"]

NEIGHBOURS = 32  # ranks that take the self-test together, so that it spans nodes and costs the same in any job


def examine(backend: str, npu_switches: Sequence[str]) -> int:
    """Prints the report, and returns the exit status."""
    selection, platform = checked_kernels(backend, parse_switches(npu_switches)).selection, platforms.current()
    in_job, leads = "RANK" in os.environ, os.environ.get("RANK", "0") == "0"

    def show(text: str) -> None:
        if leads:  # each part at once, in case the next one crashes the process
            print(text, end="\n\n", flush=True)

    show(machine.versions())
    show(machine.devices(platform))
    if cached := machine.cached_choices():
        show(cached)
    choices.configure(False)  # no model has the checks' shapes
    show(machine.backend_choices(selection, platform))
    machine.require_backend(selection, platform)
    if in_job and not dist.is_initialized():
        join_job()
    outcomes = worst_of_ranks(check_operators(selection, platform.local_device(), list(DTYPES.values())))
    show(outcome_table("Operators, against the float64 reference on the CPU", outcomes))
    if in_job:
        exchanges = worst_of_ranks(check_collectives(selection, platform.local_device()))
        show(outcome_table(f"Collectives of {dist.get_world_size()} ranks over {platform.collectives}", exchanges))
        outcomes += exchanges
        dist.destroy_process_group()
    failed = sum(not outcome.passed for outcome in outcomes)
    show(f"{failed} of {len(outcomes)} checks failed." if failed else f"All {len(outcomes)} checks passed.")
    return int(failed > 0)


def self_test(backend: str | Backend, precision: str) -> None:
    """Raises if the device of this rank or of a neighbour gives wrong results."""
    choices.configure(False)  # no model has the checks' shapes
    device, dtypes = platforms.current().local_device(), list(dict.fromkeys([torch.float32, DTYPES[precision]]))
    outcomes: list[Outcome] = worst_of_ranks(check_operators(backend, device, dtypes), NEIGHBOURS)
    if dist.get_world_size() > 1:
        group = neighbourhood(NEIGHBOURS)
        outcomes += worst_of_ranks(check_collectives(backend, device, group), NEIGHBOURS)
        dist.destroy_process_group(group)
    if failed := [outcome for outcome in outcomes if not outcome.passed]:
        raise UserError(
            f"{outcome_table('the self-test failed, so nothing was trained', failed)}\n"
            "Try kernels.backend=torch or the kernels.npu switches, and report what `ssm-megatron doctor` prints. "
            "kernels.self_test=false skips the test"
        )
    if dist.get_rank() == 0:
        print(f"Self-test: all {len(outcomes)} checks passed", flush=True)
