"""Random problems in a call's class of shape, on which the tuner checks and times an operator's candidates."""

import importlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ssm_megatron.parallel.segments import Segments, Span

CHECKED_DOCUMENTS = (1300, 1, 235)  # several chunks, and ends inside tiles
TIMED_VALUES, TIMED_LENGTHS = 2**26, (2048, 32768)  # of x, which then outgrows a GPU's cache

_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_TF32_TOLERANCE = 1e-2

Tensors = Mapping[str, Tensor | None]


class Trial:
    """One problem. An operator subclasses this in its triton/tiles.py."""

    operator: ClassVar[str]
    tokens: ClassVar[tuple[str, ...]] = ("x",)  # the tensors that start with the rows and the length
    has_rows: ClassVar[bool] = True

    def __init__(self, shape: "Shape", device: torch.device, documents: Sequence[int], states: bool, seed: int) -> None:
        self.options, self.generator = dict(shape.options), torch.Generator(device).manual_seed(seed)
        edges = [0, *itertools.accumulate(documents)]
        self.segments = Segments(1, edges[-1], [Span(0, *pair) for pair in itertools.pairwise(edges)])
        leading = (1, edges[-1]) if self.has_rows else (edges[-1],)
        self.tensors = {
            name: self.plausible(name, self._draw(*leading * (name in self.tokens), *sizes)).to(dtype)
            for name, dtype, sizes in shape.tensors
        }
        x = self.tensors["x"]
        self.tensors["dy"] = self._draw(*x.shape).to(x.dtype)
        sizes, dtype = self.state()
        if states and sizes and all(sizes):
            self.tensors |= {name: self._draw(len(documents), *sizes).to(dtype) for name in ("entering", "d_leaving")}

    def plausible(self, name: str, values: Tensor) -> Tensor:
        """A tensor, from standard normal `values`. Decay should be slow, so that a fault in a state shows."""
        return values

    def state(self) -> tuple[tuple[int, ...], torch.dtype]:
        """The sizes and type of one sequence's state."""
        return (), torch.float32

    def run(self, kernels: Any, tensors: dict[str, Tensor], dy: Tensor, d_leaving: Tensor | None) -> Tensors:
        """The outputs and gradients of one backend's module. `tensors` may include the "entering" state."""
        raise NotImplementedError

    def solve(self, backend: str, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
        kernels = importlib.import_module(type(self).__module__.removesuffix("triton.tiles") + backend)
        tensors = {key: tensor.to(dtype or tensor.dtype).detach() for key, tensor in self.tensors.items()}
        results = self.run(kernels, tensors, tensors.pop("dy"), tensors.pop("d_leaving", None))
        return {key: result.detach() for key, result in results.items() if result is not None}

    def _draw(self, *sizes: int) -> Tensor:
        return torch.randn(sizes, generator=self.generator, device=self.generator.device, dtype=torch.float32)


class ScanTrial(Trial):
    """For kernels that are a `Scan`."""

    inputs: ClassVar[Any]  # its named tuple

    def scan_options(self) -> Any:
        return None

    def run(self, kernels: Any, tensors: dict[str, Tensor], dy: Tensor, d_leaving: Tensor | None) -> Tensors:
        names = self.inputs._fields
        call = self.inputs(*map(tensors.get, names)), self.scan_options(), self.segments
        there, back = _Relay(tensors.get("entering")), _Relay(d_leaving)
        with torch.no_grad():
            y, kept = kernels.forward(*call, there)
            gradients = kernels.backward(*call, back, kept, dy)
        results = {"y": y, "the leaving state": there.summary, "d_entering": back.summary}
        return results | {f"d_{name}": gradient for name, gradient in zip(names, gradients, strict=True)}


class _Relay:
    is_local, result = False, None  # so that the summaries are checked too

    def __init__(self, given: Tensor | None) -> None:
        self.given, self.wants_summary = given, given is not None
        self.summary: Tensor | None = None

    def send(self, summary: Tensor, total_step: Tensor | None = None) -> None:
        self.summary = summary

    def pass_on(self) -> None:
        """Nothing travels."""

    def receive(self) -> Tensor | None:
        return self.given


class Shape(NamedTuple):
    """A class of calls: all that their kernels are compiled for, and nothing about rows, lengths or states."""

    trial: type[Trial]
    tensors: tuple[tuple[str, torch.dtype, tuple[int, ...]], ...]
    options: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, trial: type[Trial], tensors: Tensors, options: Mapping[str, Any]) -> "Shape":
        leading = dict.fromkeys(trial.tokens, 1 + trial.has_rows)
        present = [(name, tensor) for name, tensor in tensors.items() if tensor is not None]
        sizes = [(name, t.dtype, tuple(map(int, t.shape[leading.get(name, 0) :]))) for name, t in present]
        return cls(trial, tuple(sizes), tuple(options.items()))

    @property
    def channels(self) -> int:
        return next(math.prod(sizes) for name, _, sizes in self.tensors if name == "x")

    def __str__(self) -> str:
        words = [f"{name}={str(dtype)[6:]}{list(sizes)}".replace(" ", "") for name, dtype, sizes in self.tensors]
        return f"{self.trial.operator}({' '.join([*words, *(f'{name}={value}' for name, value in self.options)])})"


def uses_tf32(shape: Shape) -> bool:
    is_wide = any(name == "x" and dtype == torch.float32 for name, dtype, _ in shape.tensors)
    return is_wide and torch.backends.cuda.matmul.fp32_precision == "tf32"


def disagreement(shape: Shape, device: torch.device, states: bool, seed: int) -> str | None:
    """What differs from the torch backend in float64. With a new seed, no stale buffer holds the right answer."""
    problem = shape.trial(shape, device, CHECKED_DOCUMENTS, states, seed)
    try:
        found = problem.solve("triton")
    except (torch.OutOfMemoryError, torch.AcceleratorError):  # no later candidate would get a fair trial
        raise
    except Exception as failure:  # a compiler can raise anything
        return f"it fails with {type(failure).__name__}: {' '.join(str(failure).split())[-300:]}"
    expected = problem.solve("torch", torch.float64)
    tolerance = max(_TF32_TOLERANCE * uses_tf32(shape), *(_TOLERANCE[dtype] for _, dtype, _ in shape.tensors))
    faults = []
    for name, truth in expected.items():
        error = float((found[name].reshape(truth.shape) - truth).norm() / truth.norm().clamp(min=1e-30))
        if not error <= tolerance * (1 + 64 / truth.numel() ** 2):  # a few sums may all nearly cancel
            faults.append(f"{name} by {error:.2g}")
    return f"it differs from the torch backend in {', '.join(faults)}" if faults else None


def workload(shape: Shape, device: torch.device) -> Callable[[], object]:
    """Forward and backward of one long sequence."""
    length = min(max(TIMED_VALUES // shape.channels, TIMED_LENGTHS[0]), TIMED_LENGTHS[1])
    problem = shape.trial(shape, device, (length,), states=False, seed=0)
    return lambda: problem.solve("triton")
