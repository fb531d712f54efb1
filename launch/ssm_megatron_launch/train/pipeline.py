"""Gives Megatron's schedules their micro-batches, and a pipeline the shapes of those that differ in length.

Megatron would exchange the shapes through the device, and so wait for it at every send. But each stage reads the data,
and knows them.
"""

import collections
from collections.abc import Iterator
from typing import Any

from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.pipeline_parallel.schedules import get_schedule_table
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from ssm_megatron_launch.data.batches import MicroBatch


def schedule_arguments(config: TransformerConfig, batches: Iterator[MicroBatch], count: int) -> dict[str, Any]:
    """The arguments that give one run of Megatron's schedule these `count` micro-batches."""
    feed = _Feed(batches, config.virtual_pipeline_model_parallel_size or 1)
    arguments = {"data_iterator": feed.iterators(), "num_microbatches": count}
    if config.pipeline_model_parallel_size == 1 or not config.variable_seq_lengths:
        return arguments
    groups = ProcessGroupCollection.use_mpu_process_groups()
    return arguments | {"p2p_communicator": _KnownShapes(groups.pp, config, feed, count), "pg_collection": groups}


class _Feed:
    """Reads each micro-batch once, and keeps it until all of this rank's chunks have had it."""

    def __init__(self, batches: Iterator[MicroBatch], chunks: int) -> None:
        self._batches = batches
        self._waiting: list[collections.deque[MicroBatch]] = [collections.deque() for _ in range(chunks)]
        self._shapes: list[tuple[int, ...]] = []

    def iterators(self) -> list[Iterator[MicroBatch]]:
        return [self._taken_from(queue) for queue in self._waiting]

    def shape(self, index: int) -> tuple[int, ...]:
        while len(self._shapes) <= index:
            self._read()
        return self._shapes[index]

    def _taken_from(self, queue: collections.deque[MicroBatch]) -> Iterator[MicroBatch]:
        while True:
            if not queue:
                self._read()
            yield queue.popleft()

    def _read(self) -> None:
        batch = next(self._batches)
        self._shapes.append(batch.tokens.shape)
        for queue in self._waiting:
            queue.append(batch)


class _KnownShapes(P2PCommunicator):
    """Activations and gradients each arrive in the order of the schedule's table.

    Between the last rank and the first, nothing follows a pass through the sender's final chunk.
    """

    def __init__(self, group: Any, config: TransformerConfig, feed: _Feed, count: int) -> None:
        super().__init__(pp_group=group, config=config)
        chunks = config.virtual_pipeline_model_parallel_size or 1
        table = get_schedule_table(count, chunks, config.microbatch_group_size_per_vp_stage)
        every, wrapping = ([index for index, chunk in table if chunk < limit] for limit in (chunks, chunks - 1))
        self._feed = feed
        self._activations = iter(wrapping if group.rank() == 0 else every)
        self._gradients = iter(wrapping if group.rank() == group.size() - 1 else every)

    def _communicate_shapes(
        self, tensor_send_next: Tensor | None, tensor_send_prev: Tensor | None, recv_prev: bool, recv_next: bool
    ) -> tuple[list[int], list[int]]:
        return self._next(self._activations) if recv_prev else [], self._next(self._gradients) if recv_next else []

    def _next(self, order: Iterator[int]) -> list[int]:
        config, (rows, length) = self.config, self._feed.shape(next(order))
        shares = config.tensor_model_parallel_size if config.sequence_parallel else 1
        return [length // shares, rows, config.hidden_size]
