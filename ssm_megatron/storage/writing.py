"""Writes a checkpoint one file at a time. The files may come from any processes and threads, in any order."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import torch
from torch import Tensor

from ssm_megatron.storage.checksums import Entry, HashingWriter
from ssm_megatron.storage.files import write_file, writing
from ssm_megatron.storage.index import Chunk, StoredTensor, write_metadata, write_zip_index
from ssm_megatron.storage.manifest import INDEX
from ssm_megatron.storage.pieces import Piece

_FORMAT = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


class WrittenFile(NamedTuple):
    name: str
    entry: Entry
    tensors: dict[str, StoredTensor]
    objects: dict[str, Chunk]

    @classmethod
    def from_json(cls, record: Any) -> "WrittenFile":
        name, entry, tensors, objects = record
        tensors = {key: StoredTensor.from_json(stored) for key, stored in tensors.items()}
        return cls(name, Entry(*entry), tensors, {key: Chunk(*chunk[:3]) for key, chunk in objects.items()})

    def for_json(self) -> Any:
        return self.name, self.entry, {key: stored.for_json() for key, stored in self.tensors.items()}, self.objects


def write_pieces(path: Path, pieces: Iterable[Piece], objects: Mapping[str, bytes]) -> WrittenFile:
    """Takes the pieces one at a time, from any device, and returns once the file is on the disk.

    Each of `objects` is from `serialized_object`.
    """
    tensors: dict[str, StoredTensor] = {}
    places = {}
    with writing(path):
        file = HashingWriter(path)
    with file:
        for key, size, offset, values in pieces:
            start = file.tell()
            with writing(path):
                torch.save(on_its_own(values), cast(IO[bytes], file))
            chunk = Chunk(path.name, start, file.tell() - start, offset, tuple(values.shape))
            tensors.setdefault(key, StoredTensor(values.dtype, size, [])).chunks.append(chunk)
            del values  # before the next is made
        with writing(path):
            for key, content in objects.items():
                places[key] = Chunk(path.name, file.tell(), file.write(content))
        return WrittenFile(path.name, file.finish(), tensors, places)


def on_its_own(values: Tensor, copy: bool = False) -> Tensor:
    """Contiguous, on the host, and alone in its storage, all of which `torch.save` would write."""
    copy = copy or not values.is_contiguous() or values.untyped_storage().nbytes() != values.nbytes
    return values.detach().to("cpu", memory_format=torch.contiguous_format, copy=copy)


def serialized(value: Any) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def serialized_object(value: Any) -> bytes:
    return serialized([value])


def write_index(folder: Path, files: Sequence[WrittenFile], common: bytes) -> dict[str, Entry]:
    """Adds what makes `files` a checkpoint, and returns the entries that are already known for its manifest.

    `common` is the serialized dictionary of all that is not sharded.
    """
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        for key, stored in file.tensors.items():
            tensors.setdefault(key, stored._replace(chunks=[])).chunks.extend(stored.chunks)
    if faulty := [key for key, stored in tensors.items() if not stored.is_tiled()]:
        raise ValueError(f"the ranks did not save each part of {faulty[0]} exactly once")
    write_metadata(folder, tensors, {key: chunk for file in files for key, chunk in file.objects.items()})
    write_file(folder / "common.pt", common)
    write_file(folder / "metadata.json", json.dumps(_FORMAT).encode())
    return {INDEX: write_zip_index(folder, tensors)} | {file.name: file.entry for file in files}
