"""The delta rule multiplies its state by a matrix, and gets context parallelism from the same state scan."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from ssm_megatron.ops.backends.torch import blocks
from ssm_megatron.ops.delta.transition import Dense
from support.problems import DECAYS, delta_problem
from support.ranks import run_ranks
from support.sharded import LAYOUTS, check_sharded


def _equal_one_rank():
    unit, decays = 2 * dist.get_world_size(), itertools.cycle(DECAYS)
    for layout in LAYOUTS:
        documents = [2 * unit, 0, unit] if layout == "zigzag_per_document" else [2 * unit + 1, 0, 1, unit - 2]
        common = {"documents": documents, "mask": torch.arange(3 * unit)[None] >= 3, "chunk_size": 2}
        for heads, values in [(1, 12), (2, 4), (5, 2), (1, 5)]:  # shared by columns, by both, by heads, and not at all
            problem = delta_problem(H=heads, V=values, K=3, decay=next(decays), **common)
            check_sharded(problem, layout, "torch")
        check_sharded(replace(problem, shared={}), layout, "torch")
        check_sharded(problem.with_options(return_state=False), layout, "torch")

    blocks._CPU_BLOCK = 3 * 2 * (2 * 2 * 8 + 6 * 8)  # three chunks, so some outputs are made before the exchange
    check_sharded(delta_problem(documents=[7 * unit + 1, 2 * unit - 1], chunk_size=2), "zigzag", "torch")

    # With beta = 2 and no decay the state is only ever reflected, so the first token reaches the last in full.
    problem = delta_problem(1, 6 * unit, decay="none", states=False)
    problem.tokens["beta"].fill_(2)
    problem.tokens["v"][:, 1:] = 0
    check_sharded(problem, "zigzag", "torch", torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [3, 4])
def test_a_delta_rule_equals_one_rank(ranks):
    run_ranks(ranks, _equal_one_rank)


@pytest.mark.parametrize(("heads", "ranks", "rows"), [(32, 8, 32), (4, 32, 32), (3, 8, 6)])
def test_columns_are_shared_only_where_heads_are_too_few(heads, ranks, rows):
    assert Dense().rows(torch.empty(1, heads, 16, 16), ranks).shape[1] == rows
