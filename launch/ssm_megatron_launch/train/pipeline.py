"""A pipeline whose micro-batches differ in length, without Megatron's exchange of their shapes.

That exchange goes through the device, and so waits for it at every send. Each stage reads the data, and knows them.
"""

import collections
import itertools
from collections.abc import Iterator
from typing import Any

from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from ssm_megatron_launch.data.batches import MicroBatch


def schedule_arguments(config: TransformerConfig, batches: Iterator[MicroBatch]) -> dict[str, Any]:
    """The arguments that give one run of Megatron's schedule these micro-batches."""
    if config.pipeline_model_parallel_size == 1 or not config.variable_seq_lengths:
        return {"data_iterator": batches}
    groups = ProcessGroupCollection.use_mpu_process_groups()
    batches, coming = itertools.tee(batches) if groups.pp.rank() > 0 else (batches, iter(()))
    communicator = _KnownShapes(groups.pp, config, coming)
    return {"data_iterator": batches, "p2p_communicator": communicator, "pg_collection": groups}


class _KnownShapes(P2PCommunicator):
    """Activations arrive in the order of the micro-batches, and gradients in the order that activations left."""

    def __init__(self, group: Any, config: TransformerConfig, coming: Iterator[MicroBatch]) -> None:
        super().__init__(pp_group=group, config=config)
        self._coming = coming
        self._sent: collections.deque[list[int]] = collections.deque()

    def _communicate_shapes(
        self, tensor_send_next: Tensor | None, tensor_send_prev: Tensor | None, recv_prev: bool, recv_next: bool
    ) -> tuple[list[int], list[int]]:
        if tensor_send_next is not None:
            self._sent.append(list(tensor_send_next.shape))
        return self._next_activation() if recv_prev else [], self._sent.popleft() if recv_next else []

    def _next_activation(self) -> list[int]:
        config, (rows, length) = self.config, next(self._coming).tokens.shape
        shares = config.tensor_model_parallel_size if config.sequence_parallel else 1
        return [length // shares, rows, config.hidden_size]
