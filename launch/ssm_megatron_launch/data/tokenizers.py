import functools
from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np


class Tokenizer(Protocol):
    """`eod`, `vocab_size` and `unique_identifiers` are what Megatron's datasets read."""

    eod: int
    vocab_size: int
    unique_identifiers: dict[str, str]

    def encode(self, blocks: Iterable[str]) -> Iterator[np.ndarray]:
        """The tokens of one document, which arrives and leaves in pieces."""


class ByteTokenizer:
    """UTF-8 bytes. The byte 0xFF never occurs in UTF-8, so it ends a document."""

    eod = 0xFF
    vocab_size = 256

    def __init__(self) -> None:
        self.unique_identifiers = {"class": "bytes"}

    def encode(self, blocks: Iterable[str]) -> Iterator[np.ndarray]:
        return (np.frombuffer(block.encode(), dtype=np.uint8) for block in blocks)


@functools.cache
def load_tokenizer(name: str) -> Tokenizer:
    return ByteTokenizer()
