"""Where each chunk of each tensor lies in a checkpoint's files.

torch's index is one pickle, which grows with the number of ranks that wrote. So it is kept for other readers, and for
checkpoints that have no other. Ours has the same facts as a JSON file for each tensor, in a zip archive.
"""

import json
import math
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ssm_megatron.storage.checksums import CheckedFile, Entry, HashingWriter, Window
from ssm_megatron.storage.files import reading, writing
from ssm_megatron.storage.manifest import INDEX, METADATA

_DCP = "torch.distributed.checkpoint"
_PATHS = {"PosixPath", "PurePosixPath"}
# All that `.metadata` is made of, besides types of tensor. They are records, and building one has no effect.
_RECORDS = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "pathlib": _PATHS,
    "pathlib._local": _PATHS,  # their home in Python 3.13
    f"{_DCP}.filesystem": {"_StorageInfo", "_StoragePrefix"},
    f"{_DCP}.planner": {"SavePlan", "TensorWriteData", "WriteItem", "WriteItemType"},
    f"{_DCP}.metadata": {
        *("BytesStorageMetadata", "ChunkStorageMetadata", "Metadata", "MetadataIndex", "StorageMeta"),
        *("TensorProperties", "TensorStorageMetadata", "_MEM_FORMAT_ENCODING"),
    },
}


class Chunk(NamedTuple):
    """What one `torch.save` wrote: a piece of a tensor, or an object."""

    file: str
    start: int
    length: int
    offset: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()


class StoredTensor(NamedTuple):
    dtype: torch.dtype
    size: tuple[int, ...]
    chunks: list[Chunk]

    @classmethod
    def from_json(cls, record: Any) -> "StoredTensor":
        dtype, size, chunks = record
        chunks = [Chunk(file, start, length, tuple(at), tuple(shape)) for file, start, length, at, shape in chunks]
        return cls(vars(torch)[dtype], tuple(size), chunks)

    def for_json(self) -> Any:
        return str(self.dtype).removeprefix("torch."), self.size, self.chunks

    def is_tiled(self) -> bool:
        """Whether no chunk is missing or there twice."""
        is_distinct = len({chunk.offset for chunk in self.chunks}) == len(self.chunks)
        return is_distinct and sum(math.prod(chunk.shape) for chunk in self.chunks) == math.prod(self.size)


class ZipIndex(Mapping[str, StoredTensor]):
    def __init__(self, folder: Path, entry: Entry) -> None:
        file = CheckedFile(folder, INDEX, entry)
        self._folder, self._window = folder, Window(file, 0, file.size)
        with reading(folder, INDEX), self._window.parsing():
            self._archive = zipfile.ZipFile(self._window)
        self._keys = dict.fromkeys(self._archive.namelist())
        self._last: dict[str, StoredTensor] = {}  # experts may be read one by one

    def __getitem__(self, key: str) -> StoredTensor:
        if key not in self._last:
            self._last = {key: self._parsed(key)}
        return self._last[key]

    def _parsed(self, key: str) -> StoredTensor:
        member = self._archive.getinfo(key)
        with reading(self._folder, INDEX), self._window.parsing():
            return StoredTensor.from_json(json.loads(self._archive.read(member)))

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def write_zip_index(folder: Path, tensors: Mapping[str, StoredTensor]) -> Entry:
    with writing(folder / INDEX), HashingWriter(folder / INDEX) as file:
        with zipfile.ZipFile(file, "w") as archive:
            for key, stored in tensors.items():
                text = json.dumps(stored.for_json(), separators=(",", ":"))
                archive.writestr(zipfile.ZipInfo(key), text, zipfile.ZIP_DEFLATED)  # with no date
        return file.finish()


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _RECORDS.get(module, ()) or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it names {module}.{name}, which could run code")


def read_metadata(folder: Path) -> tuple[dict[str, StoredTensor], dict[str, Chunk]]:
    """Its tensors and its objects."""
    with reading(folder, METADATA), (folder / METADATA).open("rb") as file:
        metadata = _MetadataUnpickler(file).load()
        places = {
            (index.fqn, tuple(index.offset or ())): (stored.relative_path, stored.offset, stored.length)
            for index, stored in metadata.storage_data.items()
        }
        tensors, objects = {}, {}
        for key, entry in metadata.state_dict_metadata.items():
            if hasattr(entry, "chunks"):
                extents = [(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in entry.chunks]
                chunks = [Chunk(*places[key, offset], offset, shape) for offset, shape in extents]
                tensors[key] = StoredTensor(entry.properties.dtype, tuple(entry.size), chunks)
            else:
                objects[key] = Chunk(*places[key, ()])
        return tensors, objects


def write_metadata(folder: Path, tensors: Mapping[str, StoredTensor], objects: Mapping[str, Chunk]) -> None:
    from torch.distributed.checkpoint import filesystem, metadata  # slow, and no reader of ours needs it

    entries: dict[str, Any] = {key: metadata.BytesStorageMetadata() for key in objects}
    chunks = {metadata.MetadataIndex(key): chunk for key, chunk in objects.items()}
    for key, (dtype, size, own) in tensors.items():
        extents = [metadata.ChunkStorageMetadata(torch.Size(chunk.offset), torch.Size(chunk.shape)) for chunk in own]
        entries[key] = metadata.TensorStorageMetadata(metadata.TensorProperties(dtype), torch.Size(size), extents)
        chunks |= {metadata.MetadataIndex(key, chunk.offset, number): chunk for number, chunk in enumerate(own)}
    results = [
        filesystem.WriteResult(index, chunk.length, filesystem._StorageInfo(chunk.file, chunk.start, chunk.length))
        for index, chunk in chunks.items()
    ]
    with writing(folder / METADATA):
        filesystem.FileSystemWriter(folder, sync_files=False).finish(metadata.Metadata(entries), [results])
