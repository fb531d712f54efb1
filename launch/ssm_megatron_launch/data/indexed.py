"""Megatron's .bin/.idx files, through its own reader and writer. Importing Megatron is slow, so it waits for a call."""

import os
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ssm_megatron_launch.errors import UserError

_LONGEST_SEQUENCE = 2**30  # the index holds 32-bit lengths


def write_indexed(prefix: Path, tokens: np.ndarray, document_ends: Sequence[int]) -> int:
    """Returns the number of sequences: one for each document, or more for a very long one."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=tokens.dtype.type)
    for start, end in zip([0, *document_ends], document_ends, strict=False):
        for first in range(start, end, _LONGEST_SEQUENCE):
            sequence = tokens[first : min(end, first + _LONGEST_SEQUENCE)]
            builder.add_document(sequence, [len(sequence)])
    builder.finalize(f"{prefix}.idx")
    return len(builder.sequence_lengths)


def read_lengths(prefix: str) -> np.ndarray:
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    try:
        dataset = IndexedDataset(prefix)
    except (AssertionError, ValueError, KeyError, OSError, struct.error) as error:
        raise UserError(
            f"{prefix}.idx and .bin are not a Megatron dataset: {error or 'the index is damaged'}"
        ) from None
    lengths = np.array(dataset.sequence_lengths)
    expected, found = int(lengths.sum(dtype=np.int64)) * dataset.index.dtype_size, os.path.getsize(f"{prefix}.bin")
    if found < expected:
        raise UserError(f"{prefix}.bin is cut short: it has {found} bytes, and its index describes {expected}")
    return lengths
