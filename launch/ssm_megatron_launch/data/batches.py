"""Turns samples into the tensors of one rank: packed if asked, then cut for context parallelism."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from megatron.core import parallel_state
from torch import Tensor

from ssm_megatron.parallel import ContextParallel
from ssm_megatron.parallel.layouts import length_multiple
from ssm_megatron.parallel.segments import device_table, edges_of
from ssm_megatron_launch.recipes import Recipe

_FIELDS = ("tokens", "labels", "loss_mask")


class MicroBatch(NamedTuple):
    tokens: Tensor  # [B,L], this rank's
    labels: Tensor
    scored: Tensor  # 1 where the label counts
    cu_seqlens: Tensor | None  # of the whole row; on the host, where the operators read it
    is_padding: Tensor | None = None  # [B,L], true where a token only pads a document. None unless `pads_documents`
    # For multi-token prediction, [depth,B,L]: the labels 1, 2, ... positions later, or -1 past the document's end.
    further_labels: Tensor | None = None
    further_scored: Tensor | None = None


def pads_documents(recipe: Recipe) -> bool:
    parallel = recipe.parallel
    return recipe.data.pack and parallel.context > 1 and parallel.context_layout == "zigzag_per_document"


def micro_batches(recipe: Recipe, dataset: Any, first: int, count: int, device: torch.device) -> Iterator[MicroBatch]:
    """This rank's `count` micro-batches of the samples from `first` on. Rows past the dataset's end score nothing."""
    rows, parallel = recipe.training.micro_batch_size, recipe.parallel
    cp = ContextParallel(parallel_state.get_context_parallel_group(), parallel.context_layout)
    for index in range(count):
        start = first + (index * parallel.data + parallel_state.get_data_parallel_rank()) * rows
        samples = [dataset[number] for number in range(start, min(start + rows, len(dataset)))]
        if recipe.data.pack:
            sources, ends, cu_seqlens = _packed(samples, recipe, cp)
        else:
            length = recipe.data.sequence_length
            sources, cu_seqlens = np.arange(rows)[:, None] * length + cp.positions(length), None
            ends = np.arange(1, rows + 1)[:, None] * length
        tokens, labels, scored = device_table(_take(samples, sources), device)
        is_padding = None
        if pads_documents(recipe):
            is_padding = device_table(sources == rows * recipe.data.sequence_length, device, torch.bool)
        batch = MicroBatch(tokens, labels, scored.float(), cu_seqlens, is_padding)
        if prediction := recipe.model.prediction:
            labels, scored = device_table(_further(samples, sources, ends, prediction.depth), device)
            batch = batch._replace(further_labels=labels, further_scored=scored.float())
        yield batch


def _further(samples: list[dict[str, Tensor]], sources: np.ndarray, ends: np.ndarray, depth: int) -> np.ndarray:
    """[2,depth,B,L]: the labels and loss mask at later positions. Each rank reads them from the whole samples."""
    later = sources + np.arange(1, depth + 1)[:, None, None]
    _, labels, scored = _take(samples, later)
    return np.stack([np.where(later < ends, labels, -1), scored * (later < ends)])


def _take(samples: list[dict[str, Tensor]], sources: np.ndarray) -> np.ndarray:
    """[3,*sources.shape]: each field at these positions of the samples, end to end. One past them gives zeros."""
    taken = np.zeros((len(_FIELDS), *sources.shape), np.int64)
    for values, name in zip(taken, _FIELDS, strict=True) if samples else ():
        rows = [sample[name].numpy() for sample in samples]
        whole = rows[0] if len(rows) == 1 else np.concatenate(rows)
        values[...] = whole.take(sources, mode="clip") * (sources < len(whole))
    return taken


def _packed(
    samples: list[dict[str, Tensor]], recipe: Recipe, cp: ContextParallel
) -> tuple[np.ndarray, np.ndarray, Tensor]:
    """One row, in which a document ends after its end token and at the end of each sample.

    Returns the positions [1,L] that this rank's tokens come from, where their documents end, and the row's boundaries.
    Padding comes from the position past the last sample. The whole row is never built.
    """
    is_last = np.zeros((recipe.training.micro_batch_size, recipe.data.sequence_length), bool)
    for row, sample in zip(is_last, samples, strict=False):
        np.equal(sample["tokens"].numpy(), recipe.data.load_tokenizer().eod, out=row)
    is_last[:, -1] = True
    edges = np.concatenate([[0], np.flatnonzero(is_last) + 1])

    parallel, lengths = recipe.parallel, np.diff(edges)
    if pads_documents(recipe):
        multiple = length_multiple(parallel.context_layout, parallel.context)
        lengths += -lengths % multiple
        if parallel.sequence:
            lengths[-1] += -lengths.sum() % (multiple * parallel.tensor)
    padded_edges = edges_of(lengths)
    cu_seqlens = torch.from_numpy(padded_edges).int()
    positions = cp.positions(int(padded_edges[-1]), cu_seqlens)
    documents = np.searchsorted(padded_edges, positions, "right") - 1
    sources = positions - (padded_edges - edges)[documents]
    ends = edges[documents + 1]
    return np.where(sources < ends, sources, is_last.size)[None], ends[None], cu_seqlens
