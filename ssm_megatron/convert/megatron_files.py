"""Reads and writes Megatron's torch_dist checkpoints block by block, with torch alone and no process group."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ssm_megatron.convert.blocks import PREDICTION, Block, Stream, Weight, in_groups, out_of_groups
from ssm_megatron.convert.refusals import check_names, check_tensor
from ssm_megatron.storage.manifest import write_manifest
from ssm_megatron.storage.reading import CheckpointReader
from ssm_megatron.storage.writing import TensorFile, WrittenFile, serialized, write_index

_MODEL_KEYS = ("embedding.", "decoder.", "output_layer.", PREDICTION)


def checked_reader(folder: Path, blocks: Sequence[Block]) -> CheckpointReader:
    """Raises unless the model's tensors there are exactly those of `blocks`."""
    reader = CheckpointReader(folder)
    entries = [key for key in reader.tensors if key.startswith(_MODEL_KEYS) and "._extra_state" not in key]
    check_names(folder, entries, [key for b in blocks for w in b.weights.values() for key in _shapes(b, w)])
    return reader


def read_megatron(folder: Path, blocks: Sequence[Block]) -> Stream:
    """The optimizer's state, if there is one, is left behind."""
    reader = checked_reader(folder, blocks)

    def load(key: str, shape: tuple[int, ...]) -> Tensor:
        piece = torch.empty(reader.size(key), dtype=reader.tensors[key].properties.dtype)
        check_tensor(key, piece, shape)
        reader.read_into(piece, key, [0] * piece.dim())
        return piece

    def whole(block: Block, weight: Weight) -> Tensor:
        return _whole(weight, [load(key, shape) for key, shape in _shapes(block, weight).items()])

    for block in blocks:
        yield block, {name: whole(block, weight) for name, weight in block.weights.items()}


def write_megatron(folder: Path, stream: Stream) -> None:
    """Each block is written as if by a rank of its own, and so to a file of its own. `folder` must be empty."""
    files: list[WrittenFile] = []
    for block, tensors in stream:
        files.append(_file_of(block, tensors, len(files)).write(folder))
        del tensors  # before the next block is read
    write_manifest(folder, write_index(folder, files, serialized({})))


def _shapes(block: Block, weight: Weight) -> dict[str, tuple[int, ...]]:
    key, shape, dim = block.prefix + weight.key, weight.shape, weight.dim
    if not weight.keyed_by_part:
        return {key: shape}
    return {f"{key}.{part}": (*shape[:dim], size, *shape[dim + 1 :]) for part, size in weight.parts.items()}


def _pieces(weight: Weight, whole: Tensor) -> Sequence[Tensor]:
    sizes = list(weight.parts.values())
    if weight.groups > 1:
        return [in_groups(whole.split(sizes), weight.groups)]
    return whole.split(sizes, weight.dim) if weight.keyed_by_part else [whole]


def _whole(weight: Weight, pieces: Sequence[Tensor]) -> Tensor:
    if weight.groups > 1:
        pieces = out_of_groups(pieces[0], list(weight.parts.values()), weight.groups)
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), weight.dim)


def _file_of(block: Block, tensors: dict[str, Tensor], number: int) -> TensorFile:
    file = TensorFile(f"__{number}_")
    for name, weight in block.weights.items():
        whole = tensors[name].float() if weight.float32 else tensors[name]
        for key, piece in zip(_shapes(block, weight), _pieces(weight, whole), strict=True):
            # A loader reads a whole chunk for any part of it, so each expert is a chunk.
            for row, chunk in enumerate(piece.split(1) if weight.stacked else [piece]):
                file.add_chunk(key, piece.shape, [row] + [0] * (chunk.dim() - 1), chunk)
    for linear, copies in block.linears.items():
        for copy in range(copies):
            file.add_object(f"{block.prefix}{linear}._extra_state/shard_{copy}_{copies}", None)
    return file
