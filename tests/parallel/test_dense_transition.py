"""A recurrence that multiplies its state by a matrix gets context parallelism from the same state scan."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from ssm_megatron.ops.backends.loop_scan import LoopScan
from ssm_megatron.ops.sequence import run_scan
from ssm_megatron.parallel.context import locate_tokens, without_padding
from ssm_megatron.parallel.transitions import Dense
from support.problems import Problem, boundaries
from support.ranks import run_ranks
from support.sharded import LAYOUTS, check_sharded


class Inputs(NamedTuple):
    x: torch.Tensor  # the values, [B,L,H,V]
    q: torch.Tensor  # [B,L,H,K]
    k: torch.Tensor
    beta: torch.Tensor  # [B,L,H]


def _segment(inputs, options, span, state, wants_outputs):
    heads, keys, values = *inputs.k.shape[2:], inputs.x.shape[-1]
    state = inputs.x.new_zeros(heads, keys, values) if state is None else state
    matrix = identity = torch.eye(keys, dtype=state.dtype).expand(heads, -1, -1)
    outputs = [state.new_zeros(0, heads, values)]
    for token in range(span.start, span.end):
        v, q, k, beta = (tensor[span.row, token] for tensor in inputs)
        written = beta[:, None, None] * k[:, :, None]
        step = identity - written * k[:, None]
        state, matrix = step @ state + written * v[:, None], step @ matrix
        outputs.append(torch.einsum("hk,hkv->hv", q, state)[None])
    return torch.cat(outputs), state, matrix


def delta_rule(x, q, k, beta, *, backend, state=None, return_state=False, cu_seqlens=None, mask=None, cp=None):
    if backend == "reference":
        return _by_definition(x[0], q[0], k[0], beta[0], state, return_state, cu_seqlens.tolist(), mask[0])
    placement = without_padding(locate_tokens(x, cu_seqlens, cp), mask, x.device)
    return run_scan(LoopScan(_segment), Inputs(x, q, k, beta), None, Dense(), state, return_state, placement)


def _by_definition(v, q, k, beta, entering, return_state, edges, mask):
    """With no segments and no matrices, and differentiated by autograd."""
    y, leaving = torch.zeros_like(v), []
    for document in range(len(edges) - 1):
        state = v.new_zeros(*k.shape[1:], v.shape[-1]) if entering is None else entering[document]
        for t in filter(mask.__getitem__, range(*edges[document : document + 2])):
            error = v[t] - torch.einsum("hk,hkv->hv", k[t], state)
            state = state + torch.einsum("h,hk,hv->hkv", beta[t], k[t], error)
            y[t] = torch.einsum("hk,hkv->hv", q[t], state)
        leaving.append(state)
    return y[None], torch.stack(leaving) if return_state else None


def _problem(documents, heads, values, keys=3):
    generator, length = torch.Generator().manual_seed(heads), sum(documents)

    def draw(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    tokens = {"x": draw(1, length, heads, values), "q": draw(1, length, heads, keys)}
    tokens |= {"k": F.normalize(draw(1, length, heads, keys), dim=-1), "beta": 2 * draw(1, length, heads).sigmoid()}
    options = {"cu_seqlens": boundaries(documents), "mask": torch.arange(length)[None] >= 3, "return_state": True}
    return Problem(delta_rule, tokens, {"state": draw(len(documents), heads, keys, values)}, options)


def _equal_the_definition():
    unit = 2 * dist.get_world_size()
    for layout in LAYOUTS:
        documents = [2 * unit, 0, unit] if layout == "zigzag_per_document" else [2 * unit + 1, 0, 1, unit - 2]
        for heads, values in [(1, 12), (2, 4), (5, 2), (1, 5)]:  # shared by columns, by both, by heads, and not at all
            problem = _problem(documents, heads, values)
            check_sharded(problem, layout, "torch")
        check_sharded(replace(problem, shared={}), layout, "torch")
        check_sharded(problem.with_options(return_state=False), layout, "torch")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_a_delta_rule_equals_its_definition(ranks):
    run_ranks(ranks, _equal_the_definition)


@pytest.mark.parametrize(("heads", "ranks", "rows"), [(32, 8, 32), (4, 32, 32), (3, 8, 6)])
def test_columns_are_shared_only_where_heads_are_too_few(heads, ranks, rows):
    assert Dense().rows(torch.empty(1, heads, 16, 16), ranks).shape[1] == rows
