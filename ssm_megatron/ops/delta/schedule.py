"""The order in which the torch backend takes chunks: every segment's first, then every second, and so on."""

import itertools

import numpy as np
import torch
from torch import Tensor

from ssm_megatron.capture import table_cache
from ssm_megatron.parallel.segments import Chunks, Segments, device_table, edges_of


class Schedule:
    """Segments are sorted from long to short, so those that still have a chunk at any step are neighbours."""

    def __init__(self, segments: Segments, size: int, device: torch.device) -> None:
        chunks = Chunks(segments, size)
        by_length = np.argsort(-chunks.counts, kind="stable")
        places, steps = np.argsort(by_length), np.arange(len(chunks)) - chunks.first[chunks.segment]
        order = np.lexsort((places[chunks.segment], steps))
        self.by_length, self.places = device_table(by_length, device), device_table(places, device)
        self._order = None if (np.diff(order) == 1).all() else device_table(order, device)
        self._steps, self._edges = steps[order], edges_of(np.bincount(steps)).tolist()

    def chunks(self, block: slice) -> Tensor | slice:
        """Which chunks a stretch of the order holds."""
        return block if self._order is None else self._order[block]

    def steps(self, block: slice, heads: int) -> list[tuple[slice, slice]]:
        """For each step in that stretch: its rows among the stretch's heads, and among the sorted segments' heads."""
        found = []
        for start, end in itertools.pairwise(self._edges[self._steps[block.start] : self._steps[block.stop - 1] + 2]):
            low, high = max(start, block.start), min(end, block.stop)
            own, held = (slice((low - origin) * heads, (high - origin) * heads) for origin in (block.start, start))
            found.append((own, held))
        return found


@table_cache(32)
def schedule(segments: Segments, size: int, device: torch.device) -> Schedule:
    return Schedule(segments, size, device)
