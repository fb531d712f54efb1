"""Checks every operator on a device against the reference, and the collectives of each kind of parallelism."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from ssm_megatron.ops.backends import Backend
from ssm_megatron.ops.samples import Problem, SequenceProblem, every_problem
from ssm_megatron.parallel import ContextParallel
from ssm_megatron.parallel.collectives import Transfer
from ssm_megatron.parallel.layouts import LayoutName
from ssm_megatron_launch.doctor.results import Outcome, Tensors, compare

_DOCUMENTS = [0, 3, 131, 144]
_LAYOUTS: dict[LayoutName, str] = {"zigzag": "under CP", "contiguous": "under CP, contiguous"}


def _values(rank: int, rows: int) -> Tensor:
    """Small integers that tell ranks and positions apart, and whose sums every type holds closely."""
    return ((torch.arange(rows * 3, device="cpu").view(rows, 3) * 7 + rank * 3) % 11).float()


# Each takes a function that puts a tensor on the device, and returns what arrived and what should have.
Upload = Callable[[Tensor], Tensor]


def _uneven(source: int, target: int) -> int:
    """With pairs that send nothing, as in the halo exchange."""
    return (source + 2 * target) % 3


def _to_the_next(source: int, target: int) -> int:
    """As in the contiguous layout, the first rank receives an empty buffer, and the last sends one."""
    return 2 * (target == source + 1)


def _all_to_all(count: Callable[[int, int], int], upload: Upload, group: dist.ProcessGroup) -> tuple[Tensor, Tensor]:
    rank, ranks = group.rank(), group.size()
    counts = [[count(source, target) for target in range(ranks)] for source in range(ranks)]
    sent = [_values(source, sum(row)) for source, row in enumerate(counts)]
    arrived = Transfer(upload(sent[rank]), counts[rank], [row[rank] for row in counts], group).wait()
    return arrived, torch.cat([rows.split(row)[rank] for rows, row in zip(sent, counts, strict=True)])


def _all_reduce(upload: Upload, group: dist.ProcessGroup) -> tuple[Tensor, Tensor]:
    rank, ranks = group.rank(), group.size()
    dist.all_reduce(total := upload(_values(rank, 4)), group=group)
    return total, torch.stack([_values(other, 4) for other in range(ranks)]).sum(0)


def _all_gather(upload: Upload, group: dist.ProcessGroup) -> tuple[Tensor, Tensor]:
    rank, ranks = group.rank(), group.size()
    dist.all_gather_into_tensor(whole := upload(torch.zeros(2 * ranks, 3)), upload(_values(rank, 2)), group=group)
    return whole, torch.cat([_values(other, 2) for other in range(ranks)])


def _reduce_scatter(upload: Upload, group: dist.ProcessGroup) -> tuple[Tensor, Tensor]:
    rank, ranks = group.rank(), group.size()
    dist.reduce_scatter_tensor(shard := upload(torch.zeros(2, 3)), upload(_values(rank, 2 * ranks)), group=group)
    return shard, torch.stack([_values(other, 2 * ranks) for other in range(ranks)]).sum(0).chunk(ranks)[rank]


def _ring(upload: Upload, group: dist.ProcessGroup) -> tuple[Tensor, Tensor]:
    rank, ranks = group.rank(), group.size()
    sent, arrived, before = upload(_values(rank, 2)), upload(torch.zeros(2, 3)), (rank - 1) % ranks
    if ranks == 1:  # there is nobody to send to
        return sent, _values(rank, 2)
    peers = dist.get_process_group_ranks(group)
    sends = [
        dist.P2POp(dist.isend, sent, peers[(rank + 1) % ranks], group),
        dist.P2POp(dist.irecv, arrived, peers[before], group),
    ]
    for work in dist.batch_isend_irecv(sends):
        work.wait()
    return arrived, _values(before, 2)


_COLLECTIVES: dict[str, Callable[..., tuple[Tensor, Tensor]]] = {
    "all_to_all_single (CP, TP)": partial(_all_to_all, _uneven),
    "all_to_all_single, empty buffers": partial(_all_to_all, _to_the_next),
    "all_reduce (TP)": _all_reduce,
    "all_gather_into_tensor (TP, DP)": _all_gather,
    "reduce_scatter_tensor (TP, DP)": _reduce_scatter,
    "batch_isend_irecv (PP)": _ring,
}


def _exchanged(
    collective: Callable[..., tuple[Tensor, Tensor]], device: torch.device, dtype: torch.dtype, group: dist.ProcessGroup
) -> tuple[Tensors, Tensors]:
    found, expected = collective(lambda t: t.to(dtype).to(device), group)
    return {"result": found}, {"result": expected}


def _split_over_ranks(
    problem: Problem, truth: Tensors, cp: ContextParallel, backend: str | Backend, device: torch.device
) -> tuple[Tensors, Tensors]:
    found = problem.solve(backend, device, torch.float32, cp)
    shared = [f"d_{name}" for name in problem.parameters]
    for name in shared:
        dist.all_reduce(total := found[name].contiguous(), group=cp.group)
        found[name] = total
    return found, {name: t if name in shared else cp.shard(t) for name, t in truth.items()}


def check_operators(backend: str | Backend, device: torch.device, dtypes: Sequence[torch.dtype]) -> list[Outcome]:
    problems, outcomes = every_problem(_DOCUMENTS[-1]), []
    problems |= {
        f"{name}, packed": own.packed(_DOCUMENTS) for name, own in problems.items() if isinstance(own, SequenceProblem)
    }
    for name, problem in sorted(problems.items()):
        truth = problem.truth()
        for dtype in dtypes:
            outcomes.append(compare(name, dtype, lambda: (problem.solve(backend, device, dtype), truth)))  # noqa: B023
    return outcomes


def check_collectives(
    backend: str | Backend, device: torch.device, group: dist.ProcessGroup | None = None
) -> list[Outcome]:
    """Among the ranks of `group`, by default all. The work grows with the square of their number."""
    group = group or dist.distributed_c10d._get_default_group()
    outcomes = [
        compare(name, dtype, partial(_exchanged, collective, device, dtype, group))
        for name, collective in _COLLECTIVES.items()
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
    ]
    pieces = 2 * group.size()
    for name, problem in every_problem(pieces * max(1, 48 // pieces)).items():
        if not isinstance(problem, SequenceProblem):
            continue
        truth = problem.truth()
        for layout, title in _LAYOUTS.items():
            check = partial(_split_over_ranks, problem, truth, ContextParallel(group, layout), backend, device)
            outcomes.append(compare(f"{name} {title}", torch.float32, check))
    return outcomes
