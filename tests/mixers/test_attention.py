"""Attention and RoPE in every context layout, against a dense float64 form."""

import pytest
import torch
import torch.distributed as dist

from ssm_megatron.mixers import AttentionConfig
from ssm_megatron.mixers.attention import causal_attention, lower_right_bias, rotate
from ssm_megatron.parallel import ContextParallel
from ssm_megatron.parallel.context import place
from support.problems import assert_agree, boundaries
from support.ranks import run_ranks

SETTINGS = AttentionConfig(rope_fraction=0.5, rope_base=50, rope_interpolation=2)


def dense(query, key, value, lengths):
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    places = torch.cat([torch.arange(length) for length in lengths])
    turns = torch.exp(1j * places[:, None, None].double() / 2 * 50.0 ** -(torch.arange(2).double() / 2))

    def rotated(x):
        turned = torch.complex(x[..., :2], x[..., 2:4]) * turns
        return torch.cat([turned.real, turned.imag, x[..., 4:]], -1)

    scores = torch.einsum("bihp,bjhp->bhij", rotated(query), rotated(key)[:, :, [0, 0, 1, 1]]) / 8**0.5
    visible = (document[:, None] == document).tril()
    return torch.einsum(
        "bhij,bjhp->bihp", scores.masked_fill(~visible, -torch.inf).softmax(-1), value[:, :, [0, 0, 1, 1]]
    )


def ours(query, key, value, cu_seqlens, cp):
    placement = place(query, cu_seqlens, cp)
    return causal_attention(rotate(query, SETTINGS, placement), rotate(key, SETTINGS, placement), value, placement)


def _equals_dense(device):
    unit = 2 * dist.get_world_size()
    for layout in ("contiguous", "zigzag", "zigzag_per_document"):
        cp = ContextParallel(dist.group.WORLD, layout)
        packed = [unit, 0, 3 * unit] if layout == "zigzag_per_document" else [1, 0, 3 * unit + 2, unit - 3 + unit]
        for rows, lengths in ((2, [5 * unit]), (1, packed), (1, [2208 if layout == "contiguous" else unit])):
            edges, generator = boundaries(lengths) if rows == 1 else None, torch.Generator().manual_seed(0)
            *whole, dy = (torch.randn(rows, sum(lengths), heads, 8, generator=generator) for heads in (4, 2, 2, 4))
            local = [cp.shard(t, edges).to(device).requires_grad_() for t in whole]
            whole = [t.double().requires_grad_() for t in whole]
            y, expected = ours(*local, edges, cp), dense(*whole, lengths)
            found = [y, *torch.autograd.grad(y, local, cp.shard(dy, edges).to(device))]
            truth = [cp.shard(t, edges) for t in (expected, *torch.autograd.grad(expected, whole, dy.double()))]
            assert_agree({index: t.cpu() for index, t in enumerate(found)}, dict(enumerate(truth)), 1e-4)


@pytest.mark.parametrize(
    ("ranks", "device"), [(1, "cpu"), (2, "cpu"), (3, "cpu"), pytest.param(2, "cuda", marks=pytest.mark.gpu)]
)
def test_equals_dense_attention(ranks, device):
    run_ranks(ranks, _equals_dense, device)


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
