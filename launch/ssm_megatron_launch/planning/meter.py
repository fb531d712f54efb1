"""Counts the memory that operators take and the bytes that collectives send, in each part of a pass."""

import weakref
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from ssm_megatron_launch.planning import shape_only


@dataclass
class Usage:
    """Bytes. `change` and `peak` count from what was held when the part began."""

    change: int = 0
    peak: int = 0
    sent: Counter[str] = field(default_factory=Counter)  # by kind of parallelism

    def __add__(self, later: "Usage") -> "Usage":
        return Usage(self.change + later.change, max(self.peak, self.change + later.peak), self.sent + later.sent)


@dataclass
class _Allocation:
    size: int
    freed: bool = False


class Meter(TorchDispatchMode):
    """Charges everything to `part`, which the caller moves on. Collectives are counted and not run."""

    def __init__(self, part: Hashable) -> None:
        super().__init__()
        self.part = part
        self._events: list[tuple[Hashable, _Allocation, int]] = []
        self._sent: dict[Hashable, Counter[str]] = {}

    def usage(self) -> tuple[dict[Hashable, Usage], int]:
        """Each part's, and the bytes of what outlives the pass: buffers that are made once and then shared."""
        parts: dict[Hashable, Usage] = {part: Usage(sent=sent) for part, sent in self._sent.items()}
        for part, allocation, sign in self._events:
            if allocation.freed:
                usage = parts.setdefault(part, Usage())
                usage.change += sign * allocation.size
                usage.peak = max(usage.peak, usage.change)
        return parts, sum(allocation.size for _, allocation, _ in self._events if not allocation.freed)

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if operator.namespace == "c10d":
            self._count(
                operator._opname, dict(zip((a.name for a in operator._schema.arguments), arguments, strict=False))
            )
            return operator(*arguments, **options or {})
        result = shape_only.run(operator, arguments, options or {})
        if not operator.is_view:
            known = {id(tensor.untyped_storage()) for tensor in shape_only.tensors_in((arguments, options))}
            for tensor in shape_only.tensors_in(result):
                if id(storage := tensor.untyped_storage()) not in known:
                    known.add(id(storage))
                    self._events.append((self.part, allocation := _Allocation(storage.nbytes()), 1))
                    weakref.finalize(storage, self._free, allocation)
        return result

    def _free(self, allocation: _Allocation) -> None:
        allocation.freed = True
        self._events.append((self.part, allocation, -1))

    def _count(self, name: str, given: dict[str, Any]) -> None:
        group = dist.ProcessGroup.unbox(given["process_group"])
        ranks = group.size()
        if name == "allreduce_":
            sent = all_reduce_bytes(sum(tensor.nbytes for tensor in given["tensors"]), ranks)
        elif name == "_allgather_base_":
            sent = given["input_tensor"].nbytes * (ranks - 1)
            shape_only.gather_copies(given["output_tensor"], given["input_tensor"], group)
        elif name == "allgather_":
            sent = sum(tensor.nbytes for tensor in given["input_tensors"]) * (ranks - 1)
        elif name == "_reduce_scatter_base_":
            sent = given["output_tensor"].nbytes * (ranks - 1)
        elif name == "reduce_scatter_":
            sent = sum(tensor.nbytes for tensor in given["output_tensors"]) * (ranks - 1)
        elif name == "alltoall_base_":
            rows, counts = given["input"], given["input_split_sizes"]
            kept = counts[group.rank()] if counts else len(rows) // ranks
            sent = (len(rows) - kept) * rows.shape[1:].numel() * rows.itemsize
        else:
            raise NotImplementedError(f"a layer calls the collective {name}, whose bytes are not counted")
        kind = "context" if group.group_desc == "CONTEXT_PARALLEL_GROUP" else "tensor"
        self._sent.setdefault(self.part, Counter())[kind] += sent


def all_reduce_bytes(size: int, ranks: int) -> int:
    """What each rank sends in a ring: all but its own share, once to reduce and once to gather."""
    return 2 * size * (ranks - 1) // ranks
