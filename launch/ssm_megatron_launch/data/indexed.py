"""Megatron's .bin/.idx files, through its own reader and writer. Importing Megatron is slow, so it waits for a call."""

import os
import struct
from pathlib import Path

import numpy as np

from ssm_megatron_launch.errors import UserError

_LONGEST_SEQUENCE = 2**30  # the index holds 32-bit lengths


def write_index(path: Path, dtype: np.dtype, document_ends: np.ndarray) -> int:
    """The index of a .bin that is written already. Returns its sequences: one for each document but a huge one."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(os.devnull, dtype=dtype.type)
    for length in np.diff(document_ends, prepend=0).tolist():
        builder.add_document([], [min(_LONGEST_SEQUENCE, left) for left in range(length, 0, -_LONGEST_SEQUENCE)])
    builder.finalize(str(path))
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
