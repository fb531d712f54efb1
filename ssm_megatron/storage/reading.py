"""Reads a checkpoint without running code from it. torch's and Megatron's own loaders unpickle whatever they find."""

import contextlib
import dataclasses
import io
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from ssm_megatron.errors import UserError
from ssm_megatron.storage.files import reading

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
_COMMON_STATE = "common_state/shard_0_1"  # where newer Megatron puts what was common.pt


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _RECORDS.get(module, ()) or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it names {module}.{name}, which could run code")


class CheckpointReader:
    """`tensors` has the size and type of each stored tensor. Every method raises `UserError` if it fails."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._files = folder, FileSystemReader(folder)
        with reading(folder, ".metadata"), (folder / ".metadata").open("rb") as file:
            self._metadata: Metadata = _MetadataUnpickler(file).load()
            self._files.set_up_storage_reader(self._metadata, True)
            entries = self._metadata.state_dict_metadata
            self.tensors = {key: entry for key, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}

    def size(self, key: str) -> tuple[int, ...]:
        if key not in self.tensors:
            raise UserError(f"{self.folder} has no tensor {key}")
        return tuple(self.tensors[key].size)

    def read_into(self, target: Tensor, key: str, offset: Sequence[int]) -> None:
        """Fills `target` from `offset` of the whole tensor. What lies beyond that tensor is left as it was."""
        with reading(self.folder, key), _refusing_objects():
            extent = ChunkStorageMetadata(torch.Size(offset), target.shape)
            items = create_read_items_for_chunk_list(key, self.tensors[key], [extent])
            self._files.read_data(LoadPlan(items), _Target(target)).wait()  # it loads with weights_only

    def common_state(self) -> dict[str, Any]:
        """All that is not sharded, such as the optimizer's step."""
        if (stored := self._metadata.storage_data.get(MetadataIndex(_COMMON_STATE))) is None:
            with reading(self.folder, "common.pt"):
                return _plain_values((self.folder / "common.pt").read_bytes())
        with reading(self.folder, stored.relative_path), (self.folder / stored.relative_path).open("rb") as file:
            file.seek(stored.offset)
            return _plain_values(file.read(stored.length))[0]


@dataclasses.dataclass
class _Target(DefaultLoadPlanner):
    tensor: Tensor

    def resolve_tensor(self, read_item: ReadItem) -> Tensor:
        return self.transform_tensor(read_item, self.tensor)


def _plain_values(content: bytes) -> Any:
    with _refusing_objects():
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


@contextlib.contextmanager
def _refusing_objects() -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError:  # torch's message advises turning the safeguard off
        raise ValueError("it holds more than tensors and plain values, which could run code") from None
