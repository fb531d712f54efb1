"""What a rank does at its start must not grow with the job."""

import contextlib
import itertools
import math

import pytest
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from megatron.core import parallel_state

from ssm_megatron_launch import doctor
from ssm_megatron_launch.checkpointing.consensus import first_given, union_over_ranks
from ssm_megatron_launch.doctor.results import compare, worst_of_ranks
from ssm_megatron_patches.groups import skip_foreign_groups
from support.ranks import run_ranks


def _unite():
    rank = dist.get_rank()
    own = {"all": rank} | ({"late": rank} if rank else {}) | ({"last": rank} if rank == 2 else {})
    return union_over_ranks(own), union_over_ranks({}), first_given(f"rank {rank}" if rank else None)


@pytest.mark.slow
def test_each_key_has_the_value_of_the_first_rank_that_has_it():
    assert run_ranks(3, _unite) == [({"all": 0, "late": 1, "last": 2}, {}, "rank 1")] * 3


def _test_in_pairs():
    doctor.NEIGHBOURS = 2
    doctor.self_test("torch", "fp32")
    found = {"y": torch.ones(1) + (dist.get_rank() == 1)}
    (outcome,) = worst_of_ranks([compare("sum", torch.float32, lambda: (found, {"y": torch.ones(1)}))], 2)
    return outcome.passed or outcome.note


@pytest.mark.slow
@pytest.mark.thorough
def test_the_self_test_keeps_to_neighbours_however_few_are_left():
    assert run_ranks(3, _test_in_pairs) == ["rank 1: wrong: y", "rank 1: wrong: y", True]


def _groups_of(rank, sizes, skipping):
    tensor, pipeline, context, data = sizes
    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=math.prod(sizes))
    try:
        with skip_foreign_groups() if skipping else contextlib.nullcontext():
            parallel_state.initialize_model_parallel(
                tensor,
                pipeline,
                context_parallel_size=context,
                expert_model_parallel_size=data,
                create_gloo_process_groups=False,
            )
        groups = dist.distributed_c10d._world.pg_names
        return {name: (group.group_desc, dist.get_process_group_ranks(group)) for group, name in groups.items()}
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


@pytest.mark.each_megatron
def test_skipping_foreign_groups_changes_no_group_and_no_name(monkeypatch):
    monkeypatch.setattr("sys.excepthook", None)  # each job wraps it
    for sizes, rank in itertools.product([(2, 3, 2, 4), (1, 1, 4, 12)], [0, 21, 47]):
        assert _groups_of(rank, sizes, skipping=True) == _groups_of(rank, sizes, skipping=False)
