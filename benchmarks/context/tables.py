"""The host's work for a new packed micro-batch on one rank: its tokens, and every table that the layers then share.

The rank is one of 32 in torch's fake process group, and its layers have the sizes of Nemotron-H 8B. The tables are
asked for directly, since the operators' own work on a CPU would hide them. Reading the samples is not counted.

    python -m benchmarks.context.tables
"""

import statistics
import time
from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from benchmarks.context.ranks import as_fake_rank
from benchmarks.figures import Figure, Record, table
from ssm_megatron.mixers.attention import rope
from ssm_megatron.ops.attention import varlen as kernels
from ssm_megatron.ops.attention.operator import own_pieces
from ssm_megatron.parallel import ContextParallel, halo, state_scan, whole_sequence
from ssm_megatron.parallel.context import Placement, locate_tokens
from ssm_megatron.parallel.regroup import regrouping
from ssm_megatron.parallel.segments import Chunks
from ssm_megatron_launch.data.batches import micro_batches
from ssm_megatron_launch.recipes import Recipe, load_recipe

LAYOUTS = ("zigzag_per_document", "zigzag", "contiguous")
TARGET_MS = 50
_CPU = torch.device("cpu")
_CHANNELS, _HALO, _STATE_BYTES = 8192 + 2 * 1024, 3, 128 * 64 * 128 * 4


def _sample(length: int, documents: int, end: int, seed: int) -> dict[str, torch.Tensor]:
    """Documents end at random positions."""
    tokens = torch.zeros(length, dtype=torch.long)
    tokens[np.random.default_rng(seed).choice(length, documents - 1, replace=False)] = end
    return {"tokens": tokens, "labels": tokens.roll(-1), "loss_mask": torch.ones(length)}


def _cheaper(placement: Placement, cp: ContextParallel, bytes_per_cut: int) -> Placement:
    x = torch.empty(1, 1, 1, dtype=torch.bfloat16).expand(1, placement.layout.length, _CHANNELS)
    moved = regrouping(placement, cp, [x], bytes_per_cut)
    return placement if moved is None else moved.placement


def _attention_tables(placement: Placement) -> None:
    layout, rank = placement.layout, placement.rank
    whole_sequence._pasts(layout, rank, _CPU)
    kernels._calls(own_pieces(layout, rank, None), 1, kernels.MAX_PIECES, _CPU)


def _stages(recipe: Recipe, sample: dict[str, torch.Tensor]) -> Iterator[str]:
    """Names each stage when it is done."""
    cp = ContextParallel(parallel_state.get_context_parallel_group(), recipe.parallel.context_layout)
    batch = next(micro_batches(recipe, [sample], 0, 1, _CPU))
    assert batch.cu_seqlens is not None
    placement = locate_tokens(batch.tokens, batch.cu_seqlens.tolist(), cp)
    yield "batch and layout"
    convolved = _cheaper(placement, cp, _HALO * _CHANNELS * 2)
    halo.Halos(convolved, _HALO, False, False, _CPU)
    Chunks(convolved.segments, 1024, _HALO)
    yield "convolution"
    scanned = _cheaper(placement, cp, 2 * _STATE_BYTES)
    state_scan._plan(scanned.layout, scanned.rank, False, False, _CPU)
    Chunks(scanned.segments, 1024)
    yield "scan"
    rope._positions_in_documents(placement.layout, placement.rank, _CPU)
    _attention_tables(placement)
    yield "attention"


def _measure(length: int, mixes: tuple[int, ...], rounds: int) -> list[Figure]:
    ranks, figures = dist.get_world_size(), []
    parallel_state.initialize_model_parallel(context_parallel_size=ranks, create_gloo_process_groups=False)
    for layout in LAYOUTS:
        settings = [f"parallel.context={ranks}", f"parallel.context_layout={layout}", "data.pack=true"]
        settings += [f"data.sequence_length={length}", "training.micro_batch_size=1"]
        recipe = load_recipe("tiny-hybrid", settings, ranks)
        for documents in mixes:
            times: dict[str, list[float]] = {}
            for seed in range(rounds):  # each has new boundaries, so nothing is cached
                sample = _sample(length, documents, recipe.data.load_tokenizer().eod, seed)
                began = time.process_time()
                for stage in _stages(recipe, sample):
                    times.setdefault(stage, []).append((time.process_time() - began) * 1000)
                    began = time.process_time()
            figures.append(
                Figure(
                    "Host's time for a packed micro-batch",
                    f"{length:,} tokens in {documents:,} documents on {ranks} ranks, {layout}",
                    "ms",
                    statistics.median(map(sum, zip(*times.values(), strict=True))),
                    target=("<=", TARGET_MS),
                    note=", ".join(f"{stage} {statistics.median(own):.1f}" for stage, own in times.items()),
                    x=documents,
                    series=layout,
                )
            )
    return figures


def _figures(toy: bool) -> list[Figure]:
    ranks, sizes = (4, (4096, (10,), 1)) if toy else (32, (2**20, (100, 1000, 2000, 4000), 9))
    return as_fake_rank(1, ranks, _measure, *sizes)


def run(record: Record) -> None:
    for figure in _figures(record.toy):
        record.add(figure)


if __name__ == "__main__":
    print(table(_figures(toy=False)))
