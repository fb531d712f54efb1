"""The bytes that a rank sends for one delta rule of Qwen3-Next's shape, counted at the collectives.

Real gloo ranks run it on a few tokens. The busiest of them then runs long sequences on meta tensors.
"""

import torch
import torch.distributed as dist

from benchmarks.context.ranks import as_fake_rank, on_ranks
from benchmarks.context.traffic import RANKS, Sent
from benchmarks.figures import Figure, Record
from benchmarks.measure import Disagreement
from ssm_megatron import ops
from ssm_megatron.parallel import ContextParallel
from ssm_megatron.parallel.layouts import LayoutName

KEY_HEADS, HEADS, SIZE = 16, 32, 128
_LAYOUTS: tuple[LayoutName, ...] = ("contiguous", "zigzag")
_FEW_TOKENS = 16
Counts = dict[tuple[LayoutName, str], int]  # by layout and direction


def _count(tokens: int, device: str) -> Counts:
    counts: Counts = {}
    assert dist.group.WORLD is not None
    for layout in _LAYOUTS:
        shapes = [(KEY_HEADS, SIZE), (KEY_HEADS, SIZE), (HEADS, SIZE), (HEADS,), (HEADS,)]
        leaves = [torch.rand(1, tokens, *s, dtype=torch.bfloat16, device=device, requires_grad=True) for s in shapes]
        (q, k, v, beta, rate), cp = leaves, ContextParallel(dist.group.WORLD, layout)
        with Sent() as forward:
            y, _ = ops.delta_rule(q, k, v, beta, -rate, normalize_qk=True, cp=cp, backend="torch")
        with Sent() as backward:
            y.sum().backward()
        counts |= {(layout, "forward"): sum(forward.log), (layout, "backward"): sum(backward.log)}
    return counts


def run(record: Record) -> None:
    real = on_ranks(RANKS, _count, _FEW_TOKENS, "cpu")
    busiest = max(range(RANKS), key=lambda rank: sum(real[rank].values()))
    lengths = (128,) if record.toy else (8192, 32768)
    for tokens in lengths:
        if (long := as_fake_rank(busiest, RANKS, _count, tokens, "meta")) != real[busiest]:
            raise Disagreement(f"{tokens} tokens a rank sent {long}, and {_FEW_TOKENS} sent {real[busiest]}")

    note = f"the same at {_FEW_TOKENS} tokens a rank on gloo, and at {' and '.join(map(str, lengths))} on meta tensors"
    for layout, direction in real[busiest]:
        record.add(
            Figure(
                "Delta rule, sent by the busiest rank",
                f"{RANKS} ranks, {HEADS} heads of {SIZE}, {layout}, {direction}",
                "MiB",
                max(counts[layout, direction] for counts in real) / 2**20,
                target=("<=", 6) if direction == "forward" else None,
                note=note,
            )
        )
