"""Attention and RoPE in every context layout, against a dense float64 form."""

import pytest
import torch
import torch.distributed as dist

from ssm_megatron.ops.attention.products import attend_in_blocks
from ssm_megatron.ops.attention.varlen import Kernels, lower_right_bias
from ssm_megatron.parallel import ContextParallel
from support.attention import LAYOUTS, check, ours, problems_for
from support.ranks import run_ranks


def _equals_dense():
    for layout in LAYOUTS:
        one_document = [2208 if layout == "contiguous" else 2 * dist.get_world_size()]
        for rows, lengths in (*problems_for(layout), (1, one_document)):
            check("cpu", lengths, rows=rows, layout=layout)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_equals_dense_attention(ranks):
    run_ranks(ranks, _equals_dense)


def _peak_bytes(length):
    tensors = [torch.randn(1, length, 1, 8, requires_grad=True) for _ in range(3)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        ours(*tensors, None, ContextParallel(dist.group.WORLD, "zigzag")).sum().backward()
    return max(event.cpu_memory_usage for event in profile.events())


def test_no_whole_sequence_scores_or_mask():
    length = 4096
    assert max(run_ranks(2, _peak_bytes, length)) < length * 2 * length / 8  # an eighth of a boolean mask


def test_the_gpus_bias_holds_no_matrix():
    assert lower_right_bias(32768, 2**20).untyped_storage().nbytes() == 0
    query, key = torch.randn(1, 1, 2, 4), torch.randn(1, 1, 5, 4)
    masks = (lower_right_bias(2, 5), torch.ones(2, 5, dtype=torch.bool).tril(3))
    torch.testing.assert_close(*(torch.nn.functional.scaled_dot_product_attention(query, key, key, m) for m in masks))


@pytest.mark.parametrize("queries", [2, 5])
def test_the_call_that_leaves_a_gpus_kernel_to_torch_is_causal(queries):
    query, key, value = torch.randn(2, queries, 4, 8), torch.randn(2, 5, 2, 8), torch.randn(2, 5, 2, 8)
    expected = attend_in_blocks(query, key, value, 0.0)
    torch.testing.assert_close(Kernels().torchs_choice(query, key, value, 0.0), expected)
