"""Attention under context parallelism that keeps nothing of other ranks' tokens: backward gathers them again.

Of all that is computed from them, only the fused kernels' results are kept, so the kernels need not run twice.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint, noop_context_fn

from ssm_megatron.ops.attention.pieces import joined
from ssm_megatron.parallel.context import Placement
from ssm_megatron.parallel.whole_sequence import gather_pasts, gather_recent

ROUND_BYTES = 2**30
MOST_ROUNDS = 8  # with fewer heads in each, a kernel would leave a GPU partly idle


def groups_in_a_round(query: Tensor, groups: int, placement: Placement, window: int | None) -> int:
    """How many key heads to take at once. A kernel's backward holds gradients of all keys for each query head.

    Every context rank gets the same answer.
    """
    ranks, length = placement.layout.ranks, query.shape[1]
    seen = ranks if window is None else min(ranks, 1 + 2 * window / length)  # a zigzag has two stretches
    fitting = int(groups * ROUND_BYTES / max(1, 2 * seen * query.nbytes))
    return min(groups, max(fitting, -(-groups // MOST_ROUNDS)))


def attend_to_gathered(
    attend: Callable[..., Tensor],
    entries: Tensor,
    rounds: Iterable[tuple[Tensor, ...]],
    placement: Placement,
    window: int | None,
    has_dropout: bool,
) -> Tensor:
    """`attend(seen, *arguments)` [B,L,heads,P] for each round's arguments, with the heads joined.

    `entries` [B,L,...] are of this rank's tokens, and `seen` has those of the keys of its `own_pieces`.
    """

    def gather(x: Tensor) -> Tensor:
        return gather_pasts(x, placement) if window is None else gather_recent(x, placement, window - 1)

    seen = _Seen(gather(entries))
    outputs = [
        checkpoint(
            lambda *arguments: attend(seen.entries, *arguments),
            *arguments,
            use_reentrant=False,
            preserve_rng_state=has_dropout,
            # A kernel that was skipped would draw no random numbers, and later ones would get its share.
            context_fn=noop_context_fn if has_dropout else _kernels_once,
        )
        for arguments in rounds
    ]
    seen.entries = None
    return _GatherAgain.apply(joined(outputs, 2), entries, gather, weakref.ref(seen))


@dataclass
class _Seen:
    """The rounds own it, so it goes with the last one's backward."""

    entries: Tensor | None


class _GatherAgain(torch.autograd.Function):
    """Passes the output on. As a step of its own, the exchange comes once, at the same point on every rank."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, entries: Tensor, gather: Callable[[Tensor], Tensor], seen: weakref.ref[_Seen]
    ) -> Tensor:
        ctx.gather, ctx.seen = gather, seen
        ctx.save_for_backward(entries)
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        gathered = ctx.gather(ctx.saved_tensors[0].detach())
        if (seen := ctx.seen()) is not None:
            seen.entries = gathered.detach().requires_grad_(ctx.needs_input_grad[1])
        return gradient, None, None, None


def _kernels_once() -> tuple[TorchDispatchMode, TorchDispatchMode]:
    """torch's selective checkpointing would refuse a second backward, and the tables that only a first call makes."""
    results: list[Any] = []
    return _KernelResults(results), _KernelResults(results)


class _KernelResults(TorchDispatchMode):
    """Runs each fused kernel whose result is not yet in the list."""

    def __init__(self, results: list[Any]) -> None:
        super().__init__()
        self.results, self.calls = results, 0

    def __enter__(self) -> Any:
        self.calls = 0
        return super().__enter__()

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if "attention" not in operator.__name__:
            return operator(*arguments, **options or {})
        if self.calls == len(self.results):
            self.results.append(operator(*arguments, **options or {}))
        self.calls += 1
        return tree_map_only(Tensor, Tensor.detach, self.results[self.calls - 1])  # autograd marks what it is given
