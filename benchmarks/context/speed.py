"""What a second rank costs in time, and how much of a slow link's latency the computation hides."""

import statistics
from collections.abc import Callable
from functools import partial

import torch.distributed as dist

from benchmarks.context import layers
from benchmarks.context.layers import Kind, Shape
from benchmarks.context.ranks import on_ranks, seconds_of_slowest
from benchmarks.context.slow_link import Wait, slow_link
from benchmarks.figures import Figure, Record

_KINDS: tuple[Kind, ...] = ("zigzag", "contiguous", "stock")
_LATENCY = 0.02


def _times(shape: Shape, tokens: int, rounds: int) -> tuple[float, dict[str, float]]:
    layers.start_megatron()
    error = layers.check(shape, min(tokens, 512))
    calls: dict[str, Callable[[], None]] = {
        kind: layers.one_pass(layers.build(kind, shape), shape, tokens) for kind in _KINDS
    }
    calls["apart"] = layers.one_pass(layers.build("contiguous", shape, alone=True), shape, tokens)
    stock_alone = layers.one_pass(layers.build("stock", shape, alone=True), shape, tokens)
    for name, call in {"one": calls["apart"], "one stock": stock_alone}.items():
        calls[name] = call if dist.get_rank() == 0 else lambda: None  # the other rank leaves the machine to it
    return error, seconds_of_slowest(calls, rounds)


def _waits(shape: Shape, tokens: int, rounds: int) -> dict[bool, list[Wait]]:
    """The median wait for each transfer of a pass, by whether all were made blocking."""
    layers.start_megatron()
    call = layers.one_pass(layers.build("zigzag", shape), shape, tokens)
    passes: dict[bool, list[list[Wait]]] = {False: [], True: []}

    def delayed(blocking: bool) -> None:
        with slow_link(_LATENCY, blocking) as waits:
            call()
        passes[blocking].append(waits)

    seconds_of_slowest({blocking: partial(delayed, blocking) for blocking in passes}, rounds)
    return {blocking: list(map(_median, zip(*own[1:], strict=True))) for blocking, own in passes.items()}


def _median(waits: tuple[Wait, ...]) -> Wait:
    return Wait(*map(statistics.median, zip(*waits, strict=True)))


def _listed(values: list[float]) -> str:
    return ", ".join(f"{value:.0f}" for value in values)


def run(record: Record) -> None:
    shape, tokens, rounds = (layers.TOY, 32, 1) if record.toy else (layers.MAMBA2_130M, 2048, 25)
    error, times = on_ranks(2, _times, shape, tokens, rounds)[0]
    cases = {
        "zigzag": ("zigzag", "one", f"agrees with stock to {error:.1e}"),
        "contiguous": ("contiguous", "one", ""),
        "stock": ("stock Megatron", "one stock", "the peer, beside itself on one rank"),
        "apart": ("no exchange", "one", "the floor: two separate sequences on this machine"),
    }
    for key, (case, base, note) in cases.items():
        record.add(
            Figure(
                "Two ranks' time",
                f"{tokens:,} tokens a rank, {case}",
                "ms",
                1e3 * times[key],
                "one rank",
                1e3 * times[base],
                "ours/theirs",
                ("<=", 1.15) if key in ("zigzag", "contiguous") else None,
                note,
            )
        )

    # A rank that is ahead also waits for the other to catch up, so the smaller wait is the one that the link causes.
    by_rank = on_ranks(2, _waits, shape, tokens, min(rounds, 5))
    ours, blocking = (
        [1e3 * min(pair).seconds for pair in zip(*(r[b] for r in by_rank), strict=True)] for b in (False, True)
    )
    beside = [1e3 * min(w.work_before for w in pair) for pair in zip(*(r[False] for r in by_rank), strict=True)]
    record.add(
        Figure(
            "Waiting for transfers",
            f"{tokens:,} tokens a rank, {1e3 * _LATENCY:g} ms of latency",
            "ms",
            sum(ours),
            "made blocking",
            sum(blocking),
            note=f"each in turn: {_listed(ours)} ms, after {_listed(beside)} ms of work",
            details={"ours": ours, "theirs": blocking, "work beside": beside},
        )
    )
