"""Reads the wanted parts of a checkpoint, and runs no code from it.

torch's and Megatron's own loaders unpickle whatever they find, and read a whole chunk for any part of it.
"""

import contextlib
import io
import itertools
import math
import operator
import pickle
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssm_megatron.errors import UserError
from ssm_megatron.storage.checksums import CheckedFile, Window
from ssm_megatron.storage.files import reading
from ssm_megatron.storage.index import Chunk, StoredTensor, ZipIndex, read_metadata
from ssm_megatron.storage.manifest import INDEX, read_manifest
from ssm_megatron.storage.pieces import Piece, cropped

_COMMON_STATE = "common_state/shard_0_1"  # where newer Megatron puts what was common.pt
_MOST_HELD = 2**24  # bytes, on their way from a file to a piece


class CheckpointReader:
    """`tensors` has the size and type of each stored tensor. Every method raises `UserError` if it fails.

    What it reads of a file with blocks is checked first. Other files must have been verified.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self._entries = folder, read_manifest(folder)
        self._file: CheckedFile | None = None  # the last one that was read
        self.tensors: Mapping[str, StoredTensor]
        self._objects: dict[str, Chunk] = {}
        if INDEX in self._entries:
            self.tensors = ZipIndex(folder, self._entries[INDEX])
        else:
            self.tensors, self._objects = read_metadata(folder)

    def stored(self, key: str) -> StoredTensor:
        if key not in self.tensors:
            raise UserError(f"{self.folder} has no tensor {key}")
        return self.tensors[key]

    def size(self, key: str) -> tuple[int, ...]:
        return self.stored(key).size

    @torch.no_grad()
    def read(self, pieces: Iterable[Piece], growing: Iterable[str] = ()) -> None:
        """Fills them. The keys in `growing` may have other numbers of rows, and those that are not stored are zero."""
        parts: dict[Chunk, list[Piece]] = {}
        growing = set(growing)
        for key, own in itertools.groupby(sorted(pieces, key=lambda piece: piece.key), lambda piece: piece.key):
            for chunk, part in self._parts(self.stored(key), own, key in growing):
                parts.setdefault(chunk, []).append(part)
        for chunk in sorted(parts):  # each file once, from its start to its end
            with reading(self.folder, parts[chunk][0].key):
                self._read_chunk(chunk, parts[chunk])

    def common_state(self) -> dict[str, Any]:
        """All that is not sharded, such as the optimizer's step."""
        if (chunk := self._objects.get(_COMMON_STATE)) is None:
            with reading(self.folder, "common.pt"):
                return _plain_values(io.BytesIO((self.folder / "common.pt").read_bytes()), "cpu")
        with reading(self.folder, chunk.file), self._archive(chunk) as archive:
            return _plain_values(archive, "cpu")[0]

    def _parts(self, stored: StoredTensor, pieces: Iterable[Piece], grows: bool) -> Iterator[tuple[Chunk, Piece]]:
        """What each chunk holds of each piece."""
        table = len(stored.chunks), len(stored.size)  # stacked experts have thousands of chunks
        starts = np.array([chunk.offset for chunk in stored.chunks], np.int64).reshape(table)
        ends = starts + np.array([chunk.shape for chunk in stored.chunks], np.int64).reshape(table)
        for key, size, offset, values in pieces:
            if stored.size[grows:] != size[grows:]:
                raise UserError(f"{self.folder} has {key} of size {stored.size}, and the model needs {size}")
            if grows:
                values[max(0, stored.size[0] - offset[0]) :].zero_()
            missing = cropped(values, offset, [0] * len(size), stored.size)[1].numel()
            for number in np.flatnonzero(((ends > offset) & (starts < np.add(offset, values.shape))).all(1)):
                chunk = stored.chunks[number]
                part = Piece(key, size, *cropped(values, offset, chunk.offset, chunk.shape))
                missing -= part.values.numel()
                if part.values.numel():
                    yield chunk, part
            if missing:
                raise UserError(f"{self.folder} does not hold each part of {key} exactly once")

    def _read_chunk(self, chunk: Chunk, parts: Iterable[Piece]) -> None:
        with self._archive(chunk) as archive:
            layout = _plain_values(archive, "meta")  # which reads no values, and says where they begin
        storage = layout.untyped_storage()
        if layout.shape != chunk.shape or storage._checkpoint_offset + storage.nbytes() > chunk.length:
            raise ValueError(f"a chunk in {chunk.file} is not of the size that the index gives")
        file, start = self._opened(chunk.file), chunk.start + storage._checkpoint_offset
        for part in parts:
            first = sum(map(operator.mul, map(operator.sub, part.offset, chunk.offset), layout.stride()))
            _copy(part.values, file, start + (layout.storage_offset() + first) * layout.itemsize, layout)

    @contextlib.contextmanager
    def _archive(self, chunk: Chunk) -> Iterator[Any]:
        window = Window(self._opened(chunk.file), chunk.start, chunk.length)
        with window.parsing():
            yield window

    def _opened(self, name: str) -> CheckedFile:
        if self._file is None or self._file.name != name:
            self._file = CheckedFile(self.folder, name, self._entries.get(name))
        return self._file


def _copy(target: Tensor, file: CheckedFile, start: int, layout: Tensor) -> None:
    """From the values at byte `start` on, which have the type and the strides of `layout`."""
    reaches = [
        (size - 1) * stride * layout.itemsize for size, stride in zip(target.shape, layout.stride(), strict=True)
    ]
    if (length := sum(reaches) + layout.itemsize) > _MOST_HELD:
        axis = reaches.index(max(reaches))
        for part in target.chunk(math.ceil(length / _MOST_HELD), axis):
            _copy(part, file, start, layout)
            start += part.shape[axis] * layout.stride(axis) * layout.itemsize
        return
    content = np.empty(length, np.uint8)
    file.read_into(content.data, start)
    target.copy_(torch.from_numpy(content).view(layout.dtype).as_strided(target.shape, layout.stride()))


def _plain_values(archive: Any, device: str) -> Any:
    try:
        return torch.load(archive, map_location=device, weights_only=True)
    except pickle.UnpicklingError:  # torch's message advises turning the safeguard off
        raise ValueError("it holds more than tensors and plain values, which could run code") from None
