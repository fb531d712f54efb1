"""Moves Megatron's sharded state dicts to and from its torch_dist format.

Megatron's own `save` and `load` mix collectives with file access, so one rank's full disk strands the others. They
also start helper processes, and unpickle whatever they find. Here no function does both, and none unpickles an object.
"""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.dict_utils import (
    dict_list_map_inplace,
    dict_list_map_outplace,
    merge,
    nested_values,
)
from megatron.core.dist_checkpointing.mapping import (
    ShardedObject,
    ShardedTensor,
    apply_factory_merges,
    is_main_replica,
)
from megatron.core.dist_checkpointing.state_dict_utils import load_preprocess, save_preprocess
from megatron.core.dist_checkpointing.utils import extract_sharded_base
from torch import Tensor

from ssm_megatron.errors import UserError
from ssm_megatron.mcore.vocabulary import is_vocabulary, rows_before
from ssm_megatron.storage.manifest import OPTIMIZER
from ssm_megatron.storage.reading import CheckpointReader
from ssm_megatron.storage.writing import TensorFile, WrittenFile, serialized


class Snapshot:
    """This rank's share of a state. Making one is a collective, and writing it is not.

    With `copy` it is held in the host's memory, and training may go on while another thread writes it. Rows past
    `vocab_size` pad the vocabulary for this layout, and are left out.
    """

    def __init__(self, state: dict[str, Any], copy: bool, vocab_size: int | None = None) -> None:
        # Megatron sends rank 0's unsharded tensors, such as the loss scale, to all ranks. Unpickled, one that was on
        # a GPU would make each of them start a context on GPU 0.
        state = dict_list_map_outplace(lambda value: value.cpu() if isinstance(value, Tensor) else value, state)
        shards, common = save_preprocess(state)
        self.common = serialized(common)
        weights, optimizer = (TensorFile(f"{kind}__{dist.get_rank()}_") for kind in ("", OPTIMIZER))
        for shard in nested_values(shards):
            if not is_main_replica(shard.replica_id):
                continue
            file = optimizer if shard.key.startswith(OPTIMIZER) else weights
            if isinstance(shard, ShardedObject):
                file.add_object(shard.unique_key, shard.data)
                continue
            chunk, shape = _chunk(shard), shard.global_shape
            if vocab_size is not None and is_vocabulary(shard):
                chunk, shape = chunk[: rows_before(shard, vocab_size)], (vocab_size, *shape[1:])
                if not len(chunk):
                    continue
            file.add_chunk(shard.key, shape, shard.global_offset, chunk.to("cpu", copy=True) if copy else chunk)
        self._files = [file for file in (weights, optimizer) if file.items]

    def write(self, folder: Path) -> list[WrittenFile]:
        """Lets go of the tensors, so it can be called only once."""
        files, self._files = self._files, []
        return [file.write(folder) for file in files]


def load_state(wanted: dict[str, Any], folder: Path) -> dict[str, Any]:
    """What `dist_checkpointing.load` returns, with no collective.

    Objects keep the values they have. They are layers' `_extra_state`, which is empty without FP8, and which
    Transformer Engine would unpickle.
    """
    reader = CheckpointReader(folder)

    def loaded(shard: Any) -> Any:
        if isinstance(shard, ShardedTensor):
            size = reader.size(shard.key)
            if is_vocabulary(shard):
                _chunk(shard).zero_()
            elif size != tuple(shard.global_shape):
                raise UserError(f"{folder} has {shard.key} of size {size}, and the model needs {shard.global_shape}")
            reader.read_into(_chunk(shard), shard.key, shard.global_offset)
        return shard.data

    wanted, unsaved, factories = load_preprocess(wanted)
    shards, _ = extract_sharded_base(wanted)
    state = merge(reader.common_state(), unsaved)
    dict_list_map_inplace(loaded, shards)
    return apply_factory_merges(merge(state, shards), factories)


def fill_new_rows(shards: dict[str, Any], folder: Path, vocab_size: int) -> None:
    """Sets the rows of the vocabulary that `folder` lacks to the mean of those that it has.

    A new token's logit is then the mean of the old ones, and so cannot take their weight, wherever they lie.
    """
    reader = CheckpointReader(folder)
    for shard in filter(is_vocabulary, nested_values(shards)):
        size = reader.size(shard.key)
        if len(new := _chunk(shard)[rows_before(shard, size[0]) : rows_before(shard, vocab_size)]):
            stored = torch.empty(size, dtype=reader.tensors[shard.key].properties.dtype)
            reader.read_into(stored, shard.key, (0, 0))
            new.copy_(stored.mean(0, dtype=torch.float32))


def _chunk(shard: ShardedTensor) -> Tensor:
    """A view with the axes of the whole tensor, which may stack layers or experts."""
    return shard.data.detach()[(None,) * shard.prepend_axis_num]
