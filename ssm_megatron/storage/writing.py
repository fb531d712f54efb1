"""Writes a checkpoint one file at a time. The files may come from any processes and threads, in any order."""

import dataclasses
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from ssm_megatron.storage.files import write_file, writing
from ssm_megatron.storage.manifest import Entry, seal

_FORMAT = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


class WrittenFile(NamedTuple):
    name: str
    entry: Entry
    plan: SavePlan
    results: list[WriteResult]


class TensorFile(DefaultSavePlanner):
    """The contents of one `.distcp` file. It holds the tensors that it is given, and does not copy them."""

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self.prefix = prefix
        self.items: list[WriteItem] = []
        self._values: dict[MetadataIndex, Tensor | bytes] = {}

    def add_chunk(self, key: str, size: Sequence[int], offset: Sequence[int], chunk: Tensor) -> None:
        """`size` is that of the whole tensor."""
        extent = ChunkStorageMetadata(torch.Size(offset), chunk.shape)
        data = TensorWriteData(extent, TensorProperties(chunk.dtype), torch.Size(size))
        self.items.append(WriteItem(MetadataIndex(key, extent.offsets), WriteItemType.SHARD, tensor_data=data))
        self._values[self.items[-1].index] = chunk

    def add_object(self, key: str, value: Any) -> None:
        self.items.append(WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO))
        self._values[self.items[-1].index] = serialized([value])

    def resolve_data(self, write_item: WriteItem) -> Tensor | io.BytesIO:
        value = self._values[write_item.index]
        return io.BytesIO(value) if isinstance(value, bytes) else value.cpu().contiguous()

    def write(self, folder: Path) -> WrittenFile:
        """Returns once the file is on the disk."""
        writer = FileSystemWriter(folder, sync_files=False, per_thread_copy_ahead=0)  # copying ahead needs a stream
        (plan,) = writer.prepare_global_plan([SavePlan(self.items)])
        plan = dataclasses.replace(plan, storage_data=dataclasses.replace(plan.storage_data, prefix=self.prefix))
        path = folder / f"{self.prefix}0.distcp"
        with writing(path):
            results = writer.write_data(plan, self).wait()
        return WrittenFile(path.name, seal(path), plan, results)


def serialized(value: Any) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def write_index(folder: Path, files: Sequence[WrittenFile], common: bytes) -> dict[str, Entry]:
    """Adds what makes `files` a checkpoint, and returns their entries for its manifest.

    `common` is the serialized dictionary of all that is not sharded.
    """
    _, metadata = create_default_global_save_plan([file.plan for file in files])
    with writing(folder / ".metadata"):
        FileSystemWriter(folder, sync_files=False).finish(metadata, [file.results for file in files])
    write_file(folder / "common.pt", common)
    write_file(folder / "metadata.json", json.dumps(_FORMAT).encode())
    return {file.name: file.entry for file in files}
