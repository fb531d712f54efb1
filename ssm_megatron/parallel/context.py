"""Context parallelism as callers name it, and as one call of an operator sees it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ssm_megatron.parallel.boundaries import Boundaries, read_boundaries, unmasked_runs
from ssm_megatron.parallel.collectives import Transfer
from ssm_megatron.parallel.layouts import (
    Layout,
    LayoutName,
    build_layout,
    check_name,
    length_multiple,
    refuse_inner_padding,
)
from ssm_megatron.parallel.segments import Segments, device_table


@dataclass(frozen=True)
class ContextParallel:
    """The ranks that share a sequence, and which of its tokens each holds.

    For R ranks: `contiguous` gives each one stretch. `zigzag` cuts the sequence into 2R equal pieces and
    gives rank r pieces r and 2R-1-r. `zigzag_per_document` cuts each document that way.
    """

    group: ProcessGroup
    layout: LayoutName = "zigzag"

    def __post_init__(self) -> None:
        check_name(self.layout)
        if not isinstance(self.group, ProcessGroup):
            raise TypeError(f"group must be a process group that this rank is in, not {self.group!r}")

    def shard(self, whole: Tensor, cu_seqlens: Boundaries | None = None, *, dim: int = 1) -> Tensor:
        """This rank's tokens of `whole`, whose sequence lies along `dim`.

        The default suits an operator's [B,L,...]. A mixer's [L,B,hidden] and flat tokens need `dim=0`.
        """
        if not -whole.dim() <= dim < whole.dim():
            raise ValueError(f"a tensor of {list(whole.shape)} has no dim={dim}; give the sequence's axis as dim")
        try:
            positions = self.positions(whole.shape[dim], cu_seqlens)
        except ValueError as error:
            raise ValueError(f"{error}. The sequence's axis is dim={dim} of {list(whole.shape)}") from None
        own = whole.index_select(dim, device_table(positions, whole.device))
        if not torch.compiler.is_dynamo_compiling():
            vars(own)["_sharded_along"] = dim % whole.dim()  # for `check_sequence_axis`
        return own

    def positions(self, length: int, cu_seqlens: Boundaries | None = None) -> np.ndarray:
        """Where this rank's tokens are in a whole row of `length`."""
        ranks = self.group.size()
        if length % (multiple := length_multiple(self.layout, ranks)):
            raise ValueError(
                f"the {self.layout} layout on {ranks} ranks needs a length divisible by {multiple}, not {length}"
            )
        layout = build_layout(self.layout, ranks, 1, length // ranks, read_boundaries(cu_seqlens, 1, length))
        return layout.positions(self.group.rank())


def check_sequence_axis(tokens: Tensor, dim: int, cp: ContextParallel | None) -> None:
    """A shard of the wrong axis has a valid shape, so only `shard`'s own result can tell that it is one."""
    if cp is None or torch.compiler.is_dynamo_compiling():
        return
    if (cut := getattr(tokens, "_sharded_along", dim)) != dim and cp.group.size() > 1:
        raise ValueError(
            f"this input has its sequence along dim={dim}, but was sharded along dim={cut}; use cp.shard(x, dim={dim})"
        )


class Placement(NamedTuple):
    """Where the tokens of one call are. A single rank is the case with no group."""

    layout: Layout
    group: ProcessGroup | None

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def segments(self) -> Segments:
        return self.layout.segments(self.rank)

    @property
    def sequences(self) -> int:
        return self.layout.documents


def locate_tokens(x: Tensor, cu_seqlens: Boundaries | None, cp: ContextParallel | None) -> Placement:
    """Which rank holds which segments of the sequences that `x` [B,L,...] is a shard of."""
    rows, length = x.shape[:2]
    if cp is None or cp.group.size() == 1:
        return Placement(build_layout("contiguous", 1, rows, length, read_boundaries(cu_seqlens, rows, length)), None)
    if length == 0:
        raise ValueError("under context parallelism every rank needs at least one token; mask it if it is padding")
    check_sequence_axis(x, 1, cp)
    ranks = cp.group.size()
    boundaries = read_boundaries(cu_seqlens, rows, length * ranks)
    return Placement(build_layout(cp.layout, ranks, rows, length, boundaries), cp.group)


def without_padding(placement: Placement, mask: Tensor | None, device: torch.device) -> Placement:
    """Drops masked tokens from the table, so that no kernel or exchange needs to know of masks."""
    if mask is None:
        return placement
    layout, group = placement
    runs = unmasked_runs(mask, placement.segments.spans)
    counts = np.bincount(layout.rank, minlength=layout.ranks).tolist()
    if group is not None:
        to_all = runs.to(device).repeat(layout.ranks, 1)
        runs = Transfer(to_all, [len(runs)] * layout.ranks, counts, group).wait().cpu()

    start, end, count = runs.numpy()[np.argsort(layout.by_rank(np.arange(len(layout))))].T
    refuse_inner_padding(layout.document[count != end - start])
    return Placement(layout.narrowed(start, count), group)
