"""Muon's step on flat shards.

Momentum, decay and the update itself work element by element, so each rank does those on its own shards, as Megatron
does AdamW's. Only the direction needs a whole matrix. For that the shards travel to the matrix's home and back.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.utils import unwrap_model
from torch import Tensor

from ssm_megatron.mcore.muon.homes import deal, spans_of
from ssm_megatron.mcore.muon.matrices import Matrix, matrices_of
from ssm_megatron.mcore.muon.orthogonal import direction_of


class _Shard(NamedTuple):
    """One of this rank's."""

    parameter: Tensor
    home: int  # ranks are counted in the whole job
    is_sent: bool  # of equal copies on the tensor-parallel ranks, one is sent and all are answered


class _Source(NamedTuple):
    """A shard as its home sees it."""

    rank: int
    place: tuple[int, slice]  # in the matrix's flattened shares
    is_sent: bool


class _Gathered(NamedTuple):
    """A matrix whose home is this rank."""

    matrix: Matrix
    shares: int
    sources: list[_Source]


class _Round(NamedTuple):
    optimizer: Any
    shards: list[_Shard]
    gathered: list[_Gathered]


class ShardedMuon:
    """Takes a model's matrices from the AdamW of a chain of distributed optimizers.

    They keep their place in it, with their rate, decay and float32 copy. Their momentum is its `exp_avg`, and they have
    no `exp_avg_sq`.
    """

    def __init__(self, chain: Any, chunks: Iterable[Any], momentum: float, lr_multiplier: float) -> None:
        self.momentum, self.lr_multiplier = momentum, lr_multiplier
        self._dtype = torch.bfloat16 if chain.config.bf16 else torch.float32  # of the messages and the iteration
        matrices = {weight: matrix for chunk in chunks for weight, matrix in matrices_of(unwrap_model(chunk)).items()}
        optimizers = [optimizer for optimizer in chain.chained_optimizers if not optimizer.is_stub_optimizer]
        self._rounds = [round_ for optimizer in optimizers for round_ in _plan(optimizer, matrices)]
        for optimizer, shards, _ in self._rounds:
            for main, _, state in (_held(optimizer, shard) for shard in shards):
                state.clear()
                state["exp_avg"] = torch.zeros_like(main)
                if not main.is_leaf:  # it views a float32 parameter, and torch would warn of its missing gradient
                    main.retain_grad()

    @torch.no_grad()
    def step(self) -> None:
        """A collective, once the gradients are final. It takes its own away, so that AdamW then leaves those alone."""
        for optimizer, shards, gathered in self._rounds:
            held = [_held(optimizer, shard) for shard in shards]
            updates = [self._advance(main.grad, state["exp_avg"]) for main, _, state in held]
            _orthogonalize(shards, updates, gathered, self._dtype, optimizer.buffers[0].grad_data.device)
            for (main, group, _), update in zip(held, updates, strict=True):
                lr = group["lr"] * self.lr_multiplier
                main.mul_(1 - lr * group["weight_decay"]).add_(update, alpha=lr)
                main.grad = None

    def _advance(self, gradient: Tensor, momentum: Tensor) -> Tensor:
        """Returns Nesterov's momentum, which in float32 takes the gradient's memory."""
        momentum.lerp_(gradient, 1 - self.momentum)
        return gradient.lerp_(momentum, self.momentum).to(self._dtype)


def _held(optimizer: Any, shard: _Shard) -> tuple[Any, dict[str, Any], dict[str, Tensor]]:
    """The float32 values, their group and their state."""
    index, order = optimizer.model_param_group_index_map[shard.parameter]
    group = optimizer.optimizer.param_groups[index]
    main = group["params"][order]
    return main, group, optimizer.optimizer.state[main]


def _plan(optimizer: Any, matrices: dict[Tensor, Matrix]) -> list[_Round]:
    """The ranks that hold this optimizer's matrices form a grid of replicas by tensor-parallel ranks."""
    if any(group["is_expert_parallel"] for group in optimizer.param_groups):
        tp_group = parallel_state.get_expert_tensor_parallel_group()
    else:
        tp_group = parallel_state.get_tensor_model_parallel_group()
    replicas, columns = map(dist.get_process_group_ranks, (optimizer.data_parallel_group, tp_group))

    def rank_at(replica: int, column: int) -> int:
        return replicas[replica] + columns[column] - dist.get_rank()  # a rank is a sum of coordinates times strides

    owned = [
        (weight, buffer) for buffer in optimizer.buffers for weight in buffer.param_index_map if weight in matrices
    ]
    shapes = [
        [size * len(columns) if dim == matrices[weight].split_dim else size for dim, size in enumerate(weight.shape)]
        for weight, _ in owned
    ]
    rounds = []
    for dealt in deal(shapes, len(replicas) * len(columns)):
        rounds.append(round_ := _Round(optimizer, [], []))
        for index, place in dealt:
            (weight, buffer), (home_replica, home_column) = owned[index], divmod(place, len(columns))
            home, is_split = rank_at(home_replica, home_column), matrices[weight].split_dim is not None
            if weight in optimizer.model_param_group_index_map:
                round_.shards.append(_Shard(weight, home, is_split or home_column == tp_group.rank()))
            if home != dist.get_rank():
                continue
            start, stop, number = buffer.param_index_map[weight]
            bucket = buffer.buckets[number]
            spans = spans_of(start - bucket.offset, stop - bucket.offset, len(bucket.grad_data) // len(replicas))
            sources = [
                _Source(
                    rank_at(span.replica, column),
                    (column if is_split else 0, slice(span.start, span.stop)),
                    is_split or column == home_column,
                )
                for span in spans
                for column in range(len(columns))
            ]
            round_.gathered.append(_Gathered(matrices[weight], len(columns) if is_split else 1, sources))
    return rounds


def _orthogonalize(
    shards: list[_Shard], updates: list[Tensor], gathered: list[_Gathered], dtype: torch.dtype, device: torch.device
) -> None:
    """Replaces each update by its shard of the direction."""
    own = list(zip(shards, updates, strict=True))
    flats = [torch.empty(job.shares, math.prod(job.matrix.shape), dtype=dtype, device=device) for job in gathered]
    at_home = [
        (source, flat[source.place]) for job, flat in zip(gathered, flats, strict=True) for source in job.sources
    ]
    _exchange(
        [(shard.home, update) for shard, update in own if shard.is_sent],
        [(source.rank, values) for source, values in at_home if source.is_sent],
    )
    for job, flat in zip(gathered, flats, strict=True):
        _turn_into_direction(job.matrix, flat.unflatten(1, job.matrix.shape))
    _exchange([(source.rank, values) for source, values in at_home], [(shard.home, update) for shard, update in own])


def _turn_into_direction(matrix: Matrix, shares: Tensor) -> None:
    """In place, on [shares,rows,columns]."""
    dim = matrix.split_dim or 0
    joined = shares.movedim(0, dim)
    whole = joined.flatten(dim, dim + 1)
    for part in matrix.parts(whole):
        part.copy_(direction_of(part.flatten(0, 1)).view_as(part))
    if dim:  # joining columns may have made a copy
        joined.copy_(whole.view_as(joined))


def _exchange(sends: list[tuple[int, Tensor]], receives: list[tuple[int, Tensor]]) -> None:
    """Two ranks list their messages in the same order. An all-to-all would connect every pair of a large job."""
    rank = dist.get_rank()
    local = ([tensor for peer, tensor in messages if peer == rank] for messages in (sends, receives))
    for source, target in zip(*local, strict=True):
        target.copy_(source)
    operations = [dist.P2POp(dist.isend, tensor, peer) for peer, tensor in sends if peer != rank]
    operations += [dist.P2POp(dist.irecv, tensor, peer) for peer, tensor in receives if peer != rank]
    for work in dist.batch_isend_irecv(operations) if operations else ():
        work.wait()
