"""Counts the memory that operators take and the bytes that collectives send, in each part of a pass."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from ssm_megatron_launch.planning import shape_only
from ssm_megatron_launch.planning.collectives import exchange


@dataclass
class Usage:
    """Bytes. `change` and `peak` count from what was held when the part began."""

    change: int = 0
    peak: int = 0
    sent: Counter[str] = field(default_factory=Counter)  # by the description of the group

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
        self.held = self.peak = 0  # bytes, over all parts
        self.sent: dict[Hashable, Counter[str]] = defaultdict(Counter)
        self._events: list[tuple[Hashable, _Allocation, int]] = []

    def usage(self) -> tuple[dict[Hashable, Usage], int]:
        """Each part's, and the bytes of what outlives the pass: buffers that are made once and then shared."""
        parts: dict[Hashable, Usage] = {part: Usage(sent=sent) for part, sent in self.sent.items()}
        for part, allocation, sign in self._events:
            if allocation.freed:
                usage = parts.setdefault(part, Usage())
                usage.change += sign * allocation.size
                usage.peak = max(usage.peak, usage.change)
        return parts, sum(allocation.size for _, allocation, _ in self._events if not allocation.freed)

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if operator.namespace == "c10d":
            group, sent, result = exchange(operator, arguments)
            self.sent[self.part][group] += sent
            return result
        result = shape_only.run(operator, arguments, options or {})
        if not operator.is_view:
            known = {id(tensor.untyped_storage()) for tensor in shape_only.tensors_in((arguments, options))}
            for tensor in shape_only.tensors_in(result):
                if id(storage := tensor.untyped_storage()) not in known:
                    known.add(id(storage))
                    self._events.append((self.part, allocation := _Allocation(storage.nbytes()), 1))
                    weakref.finalize(storage, self._free, allocation)
                    self.held += allocation.size
                    self.peak = max(self.peak, self.held)
        return result

    def _free(self, allocation: _Allocation) -> None:
        allocation.freed = True
        self.held -= allocation.size
        self._events.append((self.part, allocation, -1))
