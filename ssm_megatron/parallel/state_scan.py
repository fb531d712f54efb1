"""The state scan: turns each segment's summary into each segment's entering state.

The transition cuts the state into rows that fold independently, and rank r folds slice r of the rows
for all segments. Backward is the same fold in reverse order. Given its true entering state and the true
gradient of its leaving state, a segment computes all its gradients alone, so autograd never sees this.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.capture import table_cache
from ssm_megatron.parallel.collectives import Transfer
from ssm_megatron.parallel.context import Placement
from ssm_megatron.parallel.layouts import Layout
from ssm_megatron.parallel.segments import device_table
from ssm_megatron.parallel.transitions import Multiplier, Transition


class LocalRelay:
    """The `Relay` of one rank, where segments are whole sequences.

    Forward, `given` is the entering state and `result` the leaving one. Backward, they are the gradients of the
    leaving and of the entering state, and `effect` is the one that the forward relay ended with.
    """

    is_local = True

    def __init__(
        self, transition: Transition, given: Tensor | None, wants_result: bool, effect: Tensor | None = None
    ) -> None:
        self.transition, self.given, self.wants_summary, self.effect = transition, given, wants_result, effect
        self.reverse = effect is not None
        self.result: Tensor | None = None

    def send(self, summary: Tensor, effect: Tensor | None = None) -> None:
        self.effect = self.effect if effect is None else effect
        self.result = summary
        if self.given is not None:
            self.result = _multiplier(self.transition, self.effect, self.reverse).advance(self.given, summary)

    def pass_on(self) -> None:
        """Nothing travels."""

    def receive(self) -> Tensor | None:
        return self.given


def _multiplier(transition: Transition, effect: Tensor | None, reverse: bool) -> Multiplier:
    assert effect is not None
    multiplier = transition.over(effect)
    return multiplier.transposed() if reverse else multiplier


class _Side(NamedTuple):
    """The segments that take part in one of the two rounds."""

    local: Tensor  # which of this rank's segments
    counts: list[int]  # how many on each rank
    slots: tuple[Tensor, Tensor]  # their (depth, document) in the fold, in rank order


class _Plan(NamedTuple):
    exits: _Side  # segments whose leaving state is needed
    entries: _Side  # segments that have an entering state
    depth: int
    documents: int


@table_cache(32)
def _plan(layout: Layout, rank: int, has_state: bool, return_state: bool, device: torch.device) -> _Plan:
    """Without states to honour, a document's ends stay out, and so does a document that one segment holds."""
    depths = np.diff(layout.first)
    is_folded = (depths > 1) | has_state | return_state
    columns = np.cumsum(is_folded) - 1
    segments = layout.by_rank(np.flatnonzero(is_folded[layout.document]))
    documents, own = layout.document[segments], layout.held(rank)
    depth = segments - layout.first[documents]

    def side(takes_part: np.ndarray) -> _Side:
        chosen = segments[takes_part]
        ranks = layout.rank[chosen]
        return _Side(
            local=device_table(np.searchsorted(own, chosen[ranks == rank]), device),
            counts=np.bincount(ranks, minlength=layout.ranks).tolist(),
            slots=(device_table(depth[takes_part], device), device_table(columns[documents[takes_part]], device)),
        )

    exits, entries = side((depth + 1 < depths[documents]) | return_state), side((depth > 0) | has_state)
    return _Plan(exits, entries, int(depths[is_folded].max(initial=0)), int(is_folded.sum()))


class StateScan:
    """The `Relay` of a context-parallel group, with the attributes of `LocalRelay`.

    Forward, `given` and `result` are the same on all ranks. Backward, each is this rank's share of a sum.
    """

    is_local = False

    def __init__(
        self,
        placement: Placement,
        device: torch.device,
        transition: Transition,
        given: Tensor | None,
        wants_result: bool,
        effect: Tensor | None = None,
    ) -> None:
        assert placement.group is not None
        self.group, self.ranks, self.rank = placement.group, placement.layout.ranks, placement.rank
        self.transition, self.given, self.wants_result, self.effect = transition, given, wants_result, effect
        self.result: Tensor | None = None
        self.reverse = effect is not None
        has_given = given is not None
        has_state, return_state = (wants_result, has_given) if self.reverse else (has_given, wants_result)
        self.plan = plan = _plan(placement.layout, self.rank, has_state, return_state, device)
        self.senders, self.receivers = (plan.entries, plan.exits) if self.reverse else (plan.exits, plan.entries)
        self.wants_summary = plan.documents > 0
        self.round_two: Transfer | None = None

    def send(self, summary: Tensor, effect: Tensor | None = None) -> None:
        """Round one: slice r of each summary goes to rank r."""
        self.shape = summary.shape
        outgoing = self._slices(summary[self.senders.local])
        if effect is not None:  # it rides along as more columns
            by_row = self.transition.effect_rows(effect[self.senders.local], self.shape[1:], self.ranks)
            self.columns = [outgoing.shape[-1], by_row.shape[-1]]
            outgoing = torch.cat([outgoing, self._by_rank(by_row)], dim=-1)
        extra = 0
        if self.reverse and self.given is not None:
            outgoing, extra = torch.cat([outgoing, self._slices(self.given)], dim=1), self.plan.documents
        self.counts = [count + extra for count in self.senders.counts]
        self.round_one = Transfer(outgoing.flatten(0, 1), [outgoing.shape[1]] * self.ranks, self.counts, self.group)

    def pass_on(self) -> None:
        """The fold, then round two: each segment's slices set out for it. `receive` does this if the scan has not."""
        if not self.wants_summary or self.round_two is not None:
            return
        reaching, final = self._fold(*self._arrivals())
        del self.round_one  # with its buffers

        outgoing, counts, extra = reaching[self.receivers.slots], self.receivers.counts, 0
        if self.wants_result and self.reverse:
            share = final.new_zeros(self.ranks, *final.shape)
            share[self.rank] = final
            self.result = self._joined(share)
        elif self.wants_result:
            outgoing = torch.cat([part for states in outgoing.split(counts) for part in (states, final)])
            extra = len(final)
        due = len(self.receivers.local) + extra
        self.round_two = Transfer(outgoing, [count + extra for count in counts], [due] * self.ranks, self.group)

    def receive(self) -> Tensor | None:
        self.pass_on()
        if self.round_two is None:
            return None
        arrived, self.round_two = self.round_two.wait(), None
        returned = self._joined(arrived.unflatten(0, (self.ranks, len(arrived) // self.ranks)))
        local = len(self.receivers.local)
        if self.wants_result and not self.reverse:
            self.result = returned[local:].clone()
        return returned.new_zeros(self.shape).index_copy_(0, self.receivers.local, returned[:local])

    def _arrivals(self) -> tuple[Tensor, Tensor | None]:
        """This rank's slice of every summary, and of what each document's fold starts from."""
        arrived = self.round_one.wait()
        if not self.reverse:
            summaries, effects = arrived.split(self.columns, -1)
            shape = (self.plan.depth, self.plan.documents, *effects.shape[1:])
            self.effect = self.transition.no_effect(effects).expand(shape).clone()
            self.effect[self.senders.slots] = effects
            return summaries, None if self.given is None else self._slices(self.given)[self.rank]
        if self.given is None:
            return arrived, None
        parts = arrived.split([size for count in self.senders.counts for size in (count, self.plan.documents)])
        return torch.cat(parts[::2]), torch.stack(parts[1::2]).sum(0)

    def _fold(self, summaries: Tensor, start: Tensor | None) -> tuple[Tensor, Tensor]:
        """What reaches each (depth, document), and what comes out at the end. Empty slots pass states through."""
        own = self.transition.map(lambda values: self._slices(values.expand(1, *self.shape[1:-1], -1))[self.rank])
        multiplier = _multiplier(own, self.effect, self.reverse)
        states = summaries.new_zeros(self.plan.depth + 1, self.plan.documents, *summaries.shape[1:])
        before, after = (states[1:], states[:-1]) if self.reverse else (states[:-1], states[1:])
        order = range(self.plan.depth)[::-1] if self.reverse else range(self.plan.depth)
        after[self.senders.slots] = summaries
        if start is not None:
            before[order[0]] = start
        for depth in order:
            multiplier[depth].advance(before[depth], after[depth], out=after[depth])
        return before, after[order[-1]]

    def _slices(self, states: Tensor) -> Tensor:
        return self._by_rank(self.transition.rows(states, self.ranks))

    def _by_rank(self, rows: Tensor) -> Tensor:
        """[S,R,...] to [ranks,S,rows of a slice,...], padded where the ranks do not divide the rows."""
        padded = F.pad(rows, (0, 0) * (rows.dim() - 2) + (0, -rows.shape[1] % self.ranks))
        return padded.unflatten(1, (self.ranks, -1)).transpose(0, 1)

    def _joined(self, slices: Tensor) -> Tensor:
        """The inverse of `_slices`."""
        return self.transition.states(slices.transpose(0, 1).flatten(1, 2), self.shape[1:])
