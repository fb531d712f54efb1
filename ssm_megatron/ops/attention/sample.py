import itertools
from typing import Any

import torch
from torch import Tensor

from ssm_megatron.ops.attention.operator import causal_attention
from ssm_megatron.ops.attention.pieces import repeat_groups
from ssm_megatron.ops.samples import Draw, Problem, SequenceProblem
from ssm_megatron.parallel.context import locate_tokens


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    backend: Any,
    cu_seqlens: Any = None,
    cp: Any = None,
    window: int | None = None,
) -> Tensor:
    if backend != "reference":
        return causal_attention(query, key, value, locate_tokens(query, cu_seqlens, cp), backend=backend, window=window)
    edges = cu_seqlens or [0, query.shape[1]]
    seen = torch.block_diag(*(torch.ones(b - a, b - a).tril() for a, b in itertools.pairwise(edges)))
    seen = seen if window is None else seen.triu(1 - window)
    key, value = (repeat_groups(t, query.shape[2]) for t in (key, value))
    scores = torch.einsum("bihp,bjhp->bhij", query, key) / query.shape[-1] ** 0.5
    weights = scores.masked_fill(seen.to(scores.device) == 0, -torch.inf).softmax(-1)
    return torch.einsum("bhij,bjhp->bihp", weights, value)


def problems(draw: Draw, length: int) -> dict[str, Problem]:
    tokens = {name: draw(2, length, heads, 16) for name, heads in {"query": 4, "key": 2, "value": 2}.items()}
    return {
        "attention": SequenceProblem(_attend, tokens),
        "attention, window": SequenceProblem(_attend, tokens, options={"window": 7}),
    }
