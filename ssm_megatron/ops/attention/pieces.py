"""How the kernels of attention are told which queries meet which keys."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Pieces:
    """How many queries and keys each piece of a row has. Its queries are those of its last keys; none is empty."""

    queries: np.ndarray
    keys: np.ndarray
    steady_shape: bool = False  # later calls will have it too, so a kernel that plans for each shape is worth it

    def split(self, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Along the second axis. One split has one backward, unlike many slices."""
        queries, keys = self.queries.tolist(), self.keys.tolist()
        return zip(query.split(queries, 1), key.split(keys, 1), value.split(keys, 1), strict=True)

    def one_by_one(
        self, attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, dropout: float
    ) -> Tensor:
        return joined([attend(*piece, dropout) for piece in self.split(query, key, value)], 1)


def joined(outputs: list[Tensor], dim: int) -> Tensor:
    """`torch.cat`, which would copy even a single tensor."""
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim)


def repeat_groups(x: Tensor, heads: int) -> Tensor:
    """[B,L,G,P] to [B,L,heads,P], for the kernels that take no grouped heads."""
    return x if x.shape[2] == heads else x.repeat_interleave(heads // x.shape[2], 2)
