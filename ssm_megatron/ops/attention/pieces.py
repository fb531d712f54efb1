"""How the kernels of attention are told which queries meet which keys."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_LEAST_BLOCK = 64


@dataclass(frozen=True, eq=False)
class Pieces:
    """How many queries and keys each piece of a row has. Its queries are those of its last keys; none is empty."""

    queries: np.ndarray
    keys: np.ndarray
    steady_shape: bool = False  # later calls will have it too, so a kernel that plans for each shape is worth it
    window: int | None = None  # the keys that a query sees, its own included

    @classmethod
    def of(cls, queries: np.ndarray, earlier: np.ndarray, window: int | None, steady_shape: bool = False) -> "Pieces":
        """Each has the keys `in_reach` of the `earlier` ones of its document. A window that hides none is dropped."""
        keys = in_reach(earlier, window) + queries
        return cls(queries, keys, steady_shape, window if window and keys.max(initial=0) > window else None)

    def split(self, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Along the second axis. One split has one backward, unlike many slices."""
        queries, keys = self.queries.tolist(), self.keys.tolist()
        return zip(query.split(queries, 1), key.split(keys, 1), value.split(keys, 1), strict=True)

    def one_by_one(
        self, attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, dropout: float
    ) -> Tensor:
        return joined([attend(*piece, dropout, self.window) for piece in self.split(query, key, value)], 1)


def in_reach(earlier: np.ndarray, window: int | None) -> np.ndarray:
    """How many of the keys before a piece its first query sees."""
    return earlier if window is None else np.minimum(earlier, window - 1)


def in_bands(
    attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, dropout: float, window: int | None
) -> Tensor:
    """One piece, in time linear in its length, by an `attend` that masks what lies outside a window.

    Each block of queries becomes a row, with a view of the keys that it sees. Slicing them would make each block's
    backward write a gradient as long as the piece.
    """
    (rows, count), keys = query.shape[:2], key.shape[1]
    if window is None or keys <= window:
        return attend(query, key, value, dropout, None)
    banded = min(count, keys - window + 1)  # the queries that have a whole window of keys
    blocks = -(-banded // max(_LEAST_BLOCK, window // 4))
    block = -(-banded // blocks)  # evenly, since the kernel's results are kept with their padding

    def as_rows(x: Tensor, overlap: int) -> Tensor:
        x = F.pad(x[:, -banded - overlap :].transpose(0, 1), (0, 0, 0, 0, 0, 0, 0, -banded % block))
        x = x.flatten(1, 2)  # the piece's own rows count as more heads
        return x.unfold(0, block + overlap, block).movedim(3, 1) if overlap else x.unflatten(0, (-1, block))

    output = attend(as_rows(query, 0), as_rows(key, window - 1), as_rows(value, window - 1), dropout, window)
    outputs = [output.flatten(0, 1)[:banded].unflatten(1, (rows, -1)).transpose(0, 1)]
    if banded < count:
        outputs.insert(0, attend(*(x[:, :-banded] for x in (query, key, value)), dropout, None))
    return joined(outputs, 1)


def joined(outputs: list[Tensor], dim: int) -> Tensor:
    """`torch.cat`, which would copy even a single tensor."""
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim)


def repeat_groups(x: Tensor, heads: int) -> Tensor:
    """[B,L,G,P] to [B,L,heads,P], for the kernels that take no grouped heads."""
    return x if x.shape[2] == heads else x.repeat_interleave(heads // x.shape[2], 2)
