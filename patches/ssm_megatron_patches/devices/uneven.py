"""All-gather and reduce-scatter with parts of unequal size, which only nccl is known to take.

Megatron needs them where TP splits experts that are also dealt out, since each rank then receives its own number of
tokens. An all-to-all sends the same bytes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ssm_megatron_patches.declaration import Patch

_MAPPINGS = "megatron.core.tensor_parallel.mappings"
_REASON = "the ranks that split an expert hold unequal numbers of tokens"


def _gather(own: Tensor, group: Any, sizes: list[int]) -> Tensor:
    whole = own.new_empty(sum(sizes), *own.shape[1:])
    copies = own.expand(len(sizes), *own.shape).flatten(0, 1).contiguous()
    dist.all_to_all_single(whole, copies, sizes, [len(own)] * len(sizes), group)
    return whole


def _reduce_scatter(whole: Tensor, group: Any, sizes: list[int]) -> Tensor:
    terms = whole.new_empty(len(sizes), rows := sizes[group.rank()], *whole.shape[1:])
    dist.all_to_all_single(terms.flatten(0, 1), whole.contiguous(), [rows] * len(sizes), sizes, group)
    return terms.sum(0)


def _if_uneven(ours: Callable[..., Tensor], keyword: str, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(original)
    def collective(input_: Tensor, group: Any, *arguments: Any, **options: Any) -> Tensor:
        sizes: Sequence[int] | None = arguments[0] if arguments else options.get(keyword)
        if sizes is None or min(sizes) == max(sizes):
            return original(input_, group, *arguments, **options)
        return ours(input_, group, list(map(int, sizes)))

    return collective


PATCHES = [
    Patch(
        f"{_MAPPINGS}:{name}_along_first_dim",
        functools.partial(_if_uneven, ours, keyword),
        _REASON,
        signature=f"input_, group, {keyword}",
    )
    for name, ours, keyword in (
        ("_gather", _gather, "output_split_sizes"),
        ("_reduce_scatter", _reduce_scatter, "input_split_sizes"),
    )
]
