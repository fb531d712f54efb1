"""The tables that a layout's arrays give, against the same worked out token by token."""

import itertools
import random

import numpy as np
import pytest
import torch

from ssm_megatron.parallel import halo, regroup, state_scan, whole_sequence
from ssm_megatron.parallel.layouts import build_layout, length_multiple

CPU = torch.device("cpu")


class Case:
    """A random layout. `documents` holds each one's tokens as (rank, row, column, position)."""

    def __init__(self, seed, masked=False, rows=None):
        draw = random.Random(seed)
        name, self.ranks = draw.choice(["contiguous", "zigzag", "zigzag_per_document"]), draw.randint(1, 5)
        multiple, self.rows = length_multiple(name, self.ranks), rows or draw.choice([1, 1, 1, 2])
        lengths = draw.sample([multiple * draw.randint(least, 3) for least in (1, 0, 0, 0)], 4)
        blocks = edges = [0, *itertools.accumulate(lengths)]
        if self.rows > 1 or name != "zigzag_per_document":
            blocks = [0, edges[-1]]
            edges = blocks if self.rows > 1 else sorted(blocks + [draw.randint(0, edges[-1]) for _ in range(4)])
        self.length = edges[-1] // self.ranks
        self.layout = build_layout(name, self.ranks, self.rows, self.length, tuple(edges) if self.rows == 1 else None)

        order = [*range(self.ranks), *reversed(range(self.ranks))][:multiple]
        owners = [r for a, b in itertools.pairwise(blocks) for r in order for _ in range((b - a) // multiple)]
        self.documents = [
            [(owners[at], row, owners[:at].count(owners[at]), at) for at in range(start, end)]
            for row in range(self.rows)
            for start, end in itertools.pairwise(edges)
        ]
        # A segment is a run of a document's tokens on one rank: (document, rank, its tokens).
        self.segments = [
            (index, rank, list(run))
            for index, tokens in enumerate(self.documents)
            for rank, run in (itertools.groupby(tokens, lambda token: token[0]) if tokens else [(0, [])])
        ]
        if masked:
            self.documents = [t[draw.randint(0, len(t)) // 2 : draw.randint(0, len(t))] for t in self.documents]
            self.segments = [(d, r, [t for t in run if t in self.documents[d]]) for d, r, run in self.segments]
            starts = [
                run[0][2] if run else old for (*_, run), old in zip(self.segments, self.layout.start, strict=True)
            ]
            self.layout = self.layout.narrowed(np.array(starts), np.array([len(run) for *_, run in self.segments]))

    def held(self, rank):
        return [index for index, segment in enumerate(self.segments) if segment[1] == rank]

    def before(self, segment):
        """Its document's earlier tokens."""
        return [t for document, _, run in self.segments[:segment] if document == self.segments[segment][0] for t in run]


def cases(**options):
    return (Case(seed, **options) for seed in range(120))


@pytest.mark.parametrize("masked", [False, True])
def test_segments_and_extents(masked):
    for case in cases(masked=masked):
        for rank in range(case.ranks):
            found = [[(row, at) for at in range(a, b)] for row, a, b in case.layout.segments(rank).spans]
            assert found == [[token[1:3] for token in case.segments[index][2]] for index in case.held(rank)]
        found = [[(row, at) for at in range(a, b)] for row, a, b in case.layout.extents]
        assert found == [[token[1::2] for token in tokens] for tokens in case.documents]


@pytest.mark.parametrize("masked", [False, True])
def test_halos_deliver_each_window_and_no_token_twice(masked):
    for case, (width, leaving) in zip(
        cases(masked=masked), itertools.cycle(itertools.product((1, 3, 7), (False, True)))
    ):
        plans = [halo._plan(case.layout, rank, width, leaving, CPU) for rank in range(case.ranks)]
        given = [[("state", index, slot) for slot in range(width)] for index in range(len(case.documents))]
        crosses = False
        for rank, plan in enumerate(plans):
            arrived = []
            for sender, other in enumerate(plans):
                sent = other.sent.split(other.send_counts)[rank]
                assert len(sent) == plan.receive_counts[sender]
                arrived += [(sender, *place) for place in torch.stack(other.taken, 1)[sent].tolist()]
            pasts = [(case.segments[index][0], case.before(index)) for index in case.held(rank)]
            pasts += list(enumerate(case.documents)) * leaving
            expected = [(given[index] + [token[:3] for token in past])[-width:] for index, past in pasts]
            sources = [*itertools.chain(*given), *arrived]
            assert [[sources[slot] for slot in window] for window in plan.windows.tolist()] == expected
            assert arrived == sorted({token for window in expected for token in window if token[0] != "state"})
            crosses |= any(token[0] != rank for token in arrived)
        assert {plan.crosses_ranks for plan in plans} == {crosses}


def test_the_state_scan_folds_each_document_in_order():
    for case, (has_state, leaving) in zip(cases(), itertools.cycle(itertools.product((False, True), repeat=2))):
        by_document = [[i for i, s in enumerate(case.segments) if s[0] == d] for d in range(len(case.documents))]
        folded = [segments for segments in by_document if len(segments) > 1 or has_state or leaving]
        slots = {index: [depth, column] for column, own in enumerate(folded) for depth, index in enumerate(own)}
        exits = {index for own in folded for index in (own if leaving else own[:-1])}
        entries = {index for own in folded for index in (own if has_state else own[1:])}
        for rank in range(case.ranks):
            plan = state_scan._plan(case.layout, rank, has_state, leaving, CPU)
            assert (plan.depth, plan.documents) == (max(map(len, folded), default=0), len(folded))
            for side, chosen in ((plan.exits, exits), (plan.entries, entries)):
                assert side.local.tolist() == [at for at, index in enumerate(case.held(rank)) if index in chosen]
                found = [part.tolist() for part in torch.stack(side.slots, 1).split(side.counts)]
                assert found == [[slots[i] for i in case.held(other) if i in chosen] for other in range(case.ranks)]


def test_tokens_are_regrouped_and_gathered_in_sequence_order():
    for case in cases(rows=1):
        dealt = torch.tensor([token[3] for token in sorted(itertools.chain(*case.documents))])
        by_rank, in_order = dealt.view(case.ranks, -1), torch.arange(len(dealt))
        order = whole_sequence._order(case.layout, CPU)
        assert torch.equal(order.positions, dealt) and torch.equal(dealt[order.inverse], in_order)
        routes = [regroup._route(case.layout, rank, CPU) for rank in range(case.ranks)]
        for rank, route in enumerate(routes):
            assert case.layout.positions(rank).tolist() == by_rank[rank].tolist()
            parts = [tokens.split(other.send_counts)[rank] for tokens, other in zip(by_rank, routes, strict=True)]
            assert list(map(len, parts)) == route.receive_counts
            own = in_order.view(case.ranks, -1)[rank]
            assert torch.equal(torch.cat(parts)[route.ordered], own) and torch.equal(
                own[route.arrival], torch.cat(parts)
            )
            pasts = [token[3] for index in case.held(rank) for token in case.before(index) + case.segments[index][2]]
            assert dealt[whole_sequence._pasts(case.layout, rank, CPU)].tolist() == pasts
