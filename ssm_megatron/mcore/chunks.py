"""A rank's virtual pipeline stages as one module. Megatron calls each a model chunk."""

from collections.abc import Sequence
from typing import Any

from torch import nn


class Chunks(nn.ModuleList):
    """For all but the forward pass. Names start with the chunk's index, and checkpoint keys stay the model's."""

    def __init__(self, chunks: Sequence[Any]) -> None:
        super().__init__(chunks)
        self.unpadded_vocab_size = chunks[0].unpadded_vocab_size

    def sharded_state_dict(self, metadata: Any = None) -> dict[str, Any]:
        chunks: list[Any] = list(self)
        return {
            f"{index}.{name}": shard
            for index, chunk in enumerate(chunks)
            for name, shard in chunk.sharded_state_dict(metadata=metadata).items()
        }


def as_one_module(chunks: Sequence[Any]) -> Any:
    return chunks[0] if len(chunks) == 1 else Chunks(chunks)
