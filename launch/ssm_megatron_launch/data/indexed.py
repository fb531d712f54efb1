"""Megatron's .bin/.idx files.

Its own writer makes the index. Its reader takes seconds to import, stumbles over damage and keeps three files open, so
we do without it.
"""

import hashlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ssm_megatron_launch.data.mapping import mapped_bytes
from ssm_megatron_launch.errors import UserError

_LONGEST_SEQUENCE = 2**30  # the index holds 32-bit lengths
_HEADER = struct.Struct("<9sQBQQ")  # signature, version, type of the tokens, sequences, document edges
_TOKEN_TYPES = dict(enumerate(["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"], 1))
_STRETCHES, _STRETCH = 64, 1 << 19  # how much of a corpus is read at each start; checkpoints hold its digest
_PADDING = -1  # Megatron leaves it out of the loss


class Index(NamedTuple):
    dtype: np.dtype
    lengths: np.ndarray  # of the sequences
    tokens: int


class Survey(NamedTuple):
    digest: str  # of the tokens that were read, and of every sequence's length
    smallest: int
    largest: int


class MappedTokens:
    """What Megatron's GPTDataset asks of an IndexedDataset.

    A large corpus is only sampled before training, and a stray token would crash a device without naming it.
    """

    def __init__(self, prefix: str, vocab_size: int) -> None:
        index, self.path_prefix, self.vocab_size = mapped_bytes(f"{prefix}.idx"), prefix, vocab_size
        _, _, code, sequences, _ = _HEADER.unpack_from(index.data)
        self.dtype, self.stored = np.dtype(_TOKEN_TYPES[code]), mapped_bytes(f"{prefix}.bin")
        self.sequence_lengths = np.frombuffer(index, "<i4", sequences, _HEADER.size)
        self.sequence_starts = np.frombuffer(index, "<i8", sequences, _HEADER.size + 4 * sequences)

    def get(self, idx: int, offset: int = 0, length: int | None = None) -> np.ndarray:
        count = int(self.sequence_lengths[idx]) - offset if length is None else int(length)
        start = int(self.sequence_starts[idx]) + offset * self.dtype.itemsize
        tokens = np.frombuffer(self.stored, self.dtype, count, start)
        if (stray := _first_stray(tokens, self.vocab_size)) is not None:
            raise _stray_token(self.path_prefix, idx, tokens[stray], self.vocab_size)
        return tokens


def write_index(path: Path, dtype: np.dtype, document_ends: np.ndarray) -> int:
    """The index of a .bin that is written already. Returns its sequences: one for each document but a huge one."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(os.devnull, dtype=dtype.type)
    for length in np.diff(document_ends, prepend=0).tolist():
        builder.add_document([], [min(_LONGEST_SEQUENCE, left) for left in range(length, 0, -_LONGEST_SEQUENCE)])
    builder.finalize(str(path))
    return len(builder.sequence_lengths)


def read_index(prefix: str) -> Index:
    """Raises unless both files are whole."""
    try:
        with open(f"{prefix}.idx", "rb") as file, open(f"{prefix}.bin", "rb") as tokens_file:
            header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
            signature, version, code, sequences, edges = _HEADER.unpack(header)
            if (signature, version) != (b"MMIDIDX\0\0", 1) or code not in _TOKEN_TYPES:
                raise UserError(f"{prefix}.idx is not the index of a Megatron dataset")
            _check_size(file.name, _HEADER.size + 12 * sequences + 8 * edges, "its header")
            dtype, lengths = np.dtype(_TOKEN_TYPES[code]), np.fromfile(file, "<i4", sequences)
            tokens = int(lengths.sum(dtype=np.int64))
            _check_size(tokens_file.name, tokens * dtype.itemsize, "its index")
    except OSError as error:
        raise UserError(f"cannot read {error.filename or prefix}: {error.strerror}") from None
    return Index(dtype, lengths, tokens)


def _check_size(path: str, expected: int, describer: str) -> None:
    if (found := os.path.getsize(path)) < expected:
        raise UserError(f"{path} is cut short: it has {found} bytes, and {describer} describes {expected}")


def _stretches(prefix: str, index: Index) -> Iterator[tuple[int, np.ndarray]]:
    """All tokens of a small corpus, and evenly spread stretches of a large one, each after its position."""
    for start in range(0, index.tokens, max(_STRETCH, -(-index.tokens // _STRETCHES))):
        count = min(_STRETCH, index.tokens - start)
        yield start, np.fromfile(f"{prefix}.bin", index.dtype, count, offset=start * index.dtype.itemsize)


def spot_check(prefix: str, index: Index) -> Survey:
    digest, smallest, largest = hashlib.sha256(index.lengths.data), 0, 0
    for _, tokens in _stretches(prefix, index):
        digest.update(tokens.data)
        smallest, largest = min(smallest, int(tokens.min())), max(largest, int(tokens.max()))
    return Survey(digest.hexdigest()[:32], smallest, largest)


def check_range(prefix: str, index: Index, survey: Survey, vocab_size: int) -> None:
    """Names the first token of the survey that is outside the vocabulary."""
    if survey.smallest >= _PADDING and survey.largest < vocab_size:
        return
    for start, tokens in _stretches(prefix, index):
        if (stray := _first_stray(tokens, vocab_size)) is not None:
            sequence = int(np.searchsorted(index.lengths.cumsum(dtype=np.int64), start + stray, "right"))
            raise _stray_token(prefix, sequence, tokens[stray], vocab_size)


def last_tokens(prefix: str, index: Index) -> list[int]:
    """Those of a few evenly spread sequences, the last among them."""
    ends = index.lengths[index.lengths > 0].cumsum(dtype=np.int64)[:: -max(1, len(index.lengths) // _STRETCHES)]
    offsets = ((ends - 1) * index.dtype.itemsize).tolist()
    return [int(np.fromfile(f"{prefix}.bin", index.dtype, 1, offset=offset)[0]) for offset in offsets]


def _first_stray(tokens: np.ndarray, vocab_size: int) -> int | None:
    """The position of the first token that is outside the vocabulary."""
    if not tokens.size or _PADDING <= int(tokens.min()) <= int(tokens.max()) < vocab_size:
        return None
    wide = tokens.astype(np.int64)
    return int(np.argmax((wide < _PADDING) | (wide >= vocab_size)))


def _stray_token(prefix: str, sequence: int, token: int, vocab_size: int) -> UserError:
    return UserError(
        f"data.path: {prefix}.bin, document {sequence + 1}: the corpus holds token {token}, but the vocabulary has "
        f"{vocab_size}; set data.tokenizer or model.vocab_size to what it was prepared with"
    )
