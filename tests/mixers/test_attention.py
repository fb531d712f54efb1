"""Attention and RoPE in every context layout, against a dense float64 form."""

import itertools

import pytest
import torch
import torch.distributed as dist

from ssm_megatron.mixers.attention.cached import cached_attention
from ssm_megatron.mixers.cache import LayerCache, StateCache
from ssm_megatron.ops.attention import torch as plain
from ssm_megatron.ops.attention.operator import attend_to_earlier_keys
from ssm_megatron.ops.attention.products import attend_in_blocks
from ssm_megatron.ops.attention.varlen import Kernels, lower_right_bias
from ssm_megatron.parallel import ContextParallel, whole_sequence
from ssm_megatron.parallel.layouts import build_layout
from support.attention import LAYOUTS, check, ours, problems_for
from support.ranks import run_ranks


def _equals_dense():
    for layout in LAYOUTS:
        one_document = [2208 if layout == "contiguous" else 2 * dist.get_world_size()]
        for rows, lengths in (*problems_for(layout), (1, one_document)):
            check("cpu", lengths, rows=rows, layout=layout)
        for (rows, lengths), window in itertools.product(problems_for(layout), (2, 8, 100)):
            check("cpu", lengths, rows=rows, layout=layout, window=window)
    _cached_window_equals_dense(ContextParallel(dist.group.WORLD, "contiguous"))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_equals_dense_attention(ranks):
    run_ranks(ranks, _equals_dense)


@pytest.mark.parametrize(("length", "window"), [(200, 3), (131, 130), (900, 600)])
def test_a_window_over_several_blocks(length, window, monkeypatch):
    check("cpu", [length], window=window)
    monkeypatch.setattr(plain, "_QUERY_BLOCK", 40)
    check("cpu", [min(length, 200)], rows=2, window=min(window, 130))


def test_a_window_counts_the_token_itself():
    value = torch.arange(1.0, 6).view(1, 5, 1, 1)
    assert attend_to_earlier_keys(0 * value, value, value, 0.0, "auto", 2).flatten().tolist() == [1, 1.5, 2.5, 3.5, 4.5]
    assert attend_to_earlier_keys(0 * value[:, :1], value, value, 0.0, "auto", 2).item() == 4.5


def _cached_window_equals_dense(cp=None):
    """Two sequences gain tokens together, and midway change slots. The third slot holds NaN until one moves there."""
    calls = [(1, 1), (2, 4), (0, 6), (1, 1), (23, 7), (1, 1), (1, 1), (5, 1)]
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(2, 34, heads, 8, generator=generator).double() for heads in (4, 2, 2))
    for window in (1, 5, 20):
        expected = attend_to_earlier_keys(query, key, value, 0.0, "auto", window)
        cache, slots, seen = StateCache(3), [1, 0], [0, 0]
        for index, counts in enumerate(calls):
            if index == 4:
                next(iter(cache.histories.values()))[2] = torch.nan
                cache.copy(slots, slots := [2, 1])
            spans = [slice(start, start + count) for start, count in zip(seen, counts, strict=True)]
            new = [torch.cat([t[0, spans[0]], t[1, spans[1]]])[None] for t in (query, key, value, expected)]
            shared = cp if max(counts) > 1 else None
            *tensors, truth = new if shared is None else map(shared.shard, new)
            found = cached_attention(*tensors, LayerCache.of(cache.batch(slots, counts), 0), shared, "auto", window)
            torch.testing.assert_close(found, truth)
            seen = [span.stop for span in spans]
        assert [history.shape[1] < 34 for history in cache.histories.values()] == [True]


def test_the_cache_of_a_window_stops_growing():
    _cached_window_equals_dense()


@pytest.mark.parametrize("length", [1024, 2**16])
@pytest.mark.parametrize(("name", "segments"), [("contiguous", 1), ("zigzag", 2)])
def test_context_ranks_send_a_window_for_each_segment_at_any_length(name, segments, length):
    plan = whole_sequence._recent(build_layout(name, 8, 1, length, None), 3, 127, torch.device("cpu"))
    assert sum(plan.send_counts) - plan.send_counts[3] == 127 * segments


def test_a_windows_backward_allocates_in_proportion_to_the_length():
    def allocated(length):
        tensors = [torch.randn(1, length, 1, 8, requires_grad=True) for _ in range(3)]
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            ours(*tensors, None, None, 16).sum().backward()
        return sum(max(0, event.self_cpu_memory_usage) for event in profile.events())

    assert allocated(2**15) < 8.5 * allocated(2**12)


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
