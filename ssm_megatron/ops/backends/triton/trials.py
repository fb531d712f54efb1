"""Random problems in a call's class of shape, on which the tuner checks and times an operator's candidates."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ssm_megatron.ops import dispatch
from ssm_megatron.ops.backends.interface import ConvInputs, ModalInputs, NormOptions, ScanInputs, ScanOptions
from ssm_megatron.parallel.segments import Segments, Span

CHECKED_DOCUMENTS = (1300, 1, 235)  # several chunks, and ends inside tiles
TIMED_VALUES, TIMED_LENGTHS = 2**26, (2048, 32768)  # of x, which then outgrows a GPU's cache

_TOKENS = ("x", "dt", "B", "C", "z")
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_TF32_TOLERANCE = 1e-2

Tensors = Mapping[str, Tensor | None]


class Shape(NamedTuple):
    """A class of calls: all that their kernels are compiled for, and nothing about rows, lengths or states."""

    operator: str
    tensors: tuple[tuple[str, torch.dtype, tuple[int, ...]], ...]
    options: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, operator: str, tensors: Tensors, options: Mapping[str, Any]) -> "Shape":
        leading = 1 if operator == "gated_rms_norm" else 2
        present = [(name, tensor) for name, tensor in tensors.items() if tensor is not None]
        sizes = [(name, t.dtype, tuple(map(int, t.shape[leading * (name in _TOKENS) :]))) for name, t in present]
        return cls(operator, tuple(sizes), tuple(options.items()))

    @property
    def channels(self) -> int:
        return next(math.prod(sizes) for name, _, sizes in self.tensors if name == "x")

    def __str__(self) -> str:
        words = [f"{name}={str(dtype)[6:]}{list(sizes)}".replace(" ", "") for name, dtype, sizes in self.tensors]
        return f"{self.operator}({' '.join([*words, *(f'{name}={value}' for name, value in self.options)])})"


def uses_tf32(shape: Shape) -> bool:
    is_wide = any(name == "x" and dtype == torch.float32 for name, dtype, _ in shape.tensors)
    return is_wide and torch.backends.cuda.matmul.fp32_precision == "tf32"


def disagreement(shape: Shape, device: torch.device, states: bool, seed: int) -> str | None:
    """What differs from the torch backend in float64. With a new seed, no stale buffer holds the right answer."""
    problem = _Problem(shape, device, CHECKED_DOCUMENTS, states, seed)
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
    problem = _Problem(shape, device, (length,), states=False, seed=0)
    return lambda: problem.solve("triton")


class _Relay:
    def __init__(self, given: Tensor | None) -> None:
        self.given, self.wants_summary = given, given is not None
        self.summary: Tensor | None = None

    def send(self, summary: Tensor, total_step: Tensor | None = None) -> None:
        self.summary = summary

    def pass_on(self) -> None:
        """Nothing travels."""

    def receive(self) -> Tensor | None:
        return self.given


class _Problem:
    def __init__(self, shape: Shape, device: torch.device, documents: tuple[int, ...], states: bool, seed: int) -> None:
        self.operator, self.options = shape.operator, dict(shape.options)
        self.generator = torch.Generator(device).manual_seed(seed)
        edges = [0, *itertools.accumulate(documents)]
        self.segments = Segments(1, edges[-1], [Span(0, *pair) for pair in itertools.pairwise(edges)])
        leading = (edges[-1],) if self.operator == "gated_rms_norm" else (1, edges[-1])
        self.tensors = {
            name: self._plausible(name, self._draw(*leading * (name in _TOKENS), *sizes)).to(dtype)
            for name, dtype, sizes in shape.tensors
        }
        x = self.tensors["x"]
        self.tensors["dy"] = self._draw(*x.shape).to(x.dtype)
        if states and (sizes := self._state_sizes()) and all(sizes):
            dtype = x.dtype if self.operator == "causal_conv" else torch.float32
            self.tensors |= {name: self._draw(len(documents), *sizes).to(dtype) for name in ("entering", "d_leaving")}

    def _draw(self, *sizes: int) -> Tensor:
        return torch.randn(sizes, generator=self.generator, device=self.generator.device, dtype=torch.float32)

    def _plausible(self, name: str, values: Tensor) -> Tensor:
        """Decay is slow, so that a fault in a state shows."""
        if name == "A":
            return -0.1 * (0.7 * values).exp()
        if name == "log_poles":
            return torch.cat([-0.02 * values[..., :1].exp(), values[..., 1:]], -1)
        if name in ("dt", "dt_bias"):
            return values - 2 * (name == "dt") if self.options["dt_softplus"] else 0.1 * values.abs()
        return values / math.sqrt(values.shape[1]) if name == "weight" and values.dim() == 2 else values

    def _state_sizes(self) -> tuple[int, ...]:
        tensors, channels = self.tensors, self.tensors["x"].shape[2:]
        if self.operator == "causal_conv":
            return tensors["weight"].shape[1] - 1, *channels
        if self.operator == "modal_conv":
            return *channels, tensors["log_poles"][0].numel()
        return (*channels, tensors["B"].shape[-1]) if "B" in tensors else ()

    def solve(self, name: str, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
        """The outputs and gradients of a backend."""
        tensors = {key: tensor.to(dtype or tensor.dtype).detach() for key, tensor in self.tensors.items()}
        solve = {"causal_conv": self._conv, "gated_rms_norm": self._norm}.get(self.operator, self._scan)
        results = solve(dispatch.load(name), tensors, tensors.pop("dy"), tensors.pop("d_leaving", None))
        return {key: result.detach() for key, result in results.items() if result is not None}

    def _scan(self, backend: Any, tensors: dict[str, Tensor], dy: Tensor, d_leaving: Tensor | None) -> Tensors:
        kind: Any = ModalInputs if self.operator == "modal_conv" else ScanInputs
        options = None if kind is ModalInputs else ScanOptions(self.options["dt_softplus"], None, None)
        scan, call = getattr(backend, self.operator), (kind(*map(tensors.get, kind._fields)), options, self.segments)
        there, back = _Relay(tensors.get("entering")), _Relay(d_leaving)
        with torch.no_grad():
            y, kept = scan.forward(*call, there)
            gradients = scan.backward(*call, back, there.given, kept, dy)
        results = {"y": y, "the leaving state": there.summary, "d_entering": back.summary}
        return results | {f"d_{name}": gradient for name, gradient in zip(kind._fields, gradients, strict=True)}

    def _conv(self, backend: Any, tensors: dict[str, Tensor], dy: Tensor, d_leaving: Tensor | None) -> Tensors:
        conv, x, weight, bias = backend.causal_conv(*map(tensors.get, ("x", "weight", "bias")))
        call = ConvInputs(x, weight, bias, tensors.get("entering")), self.options["silu"], self.segments
        with torch.no_grad():
            y, (dx, d_weight, d_bias, d_entering) = conv.forward(*call), conv.backward(*call, dy)
        if len(weight) != len(tensors["weight"]):  # this backend gave each channel a filter of its own
            d_weight = d_weight.unflatten(0, (len(tensors["weight"]), -1)).sum(1)
        return {"y": y, "d_x": dx, "d_weight": d_weight, "d_bias": d_bias, "d_entering": d_entering}

    def _norm(self, backend: Any, tensors: dict[str, Tensor], dy: Tensor, d_leaving: Tensor | None) -> Tensors:
        leaves = [tensor.requires_grad_() for tensor in tensors.values()]
        width, before = self.options["width"], self.options["norm_before_gate"]
        options = NormOptions(1e-5, width, width, before, None)
        y = backend.gated_rms_norm(*map(tensors.get, ("x", "weight", "z", "bias")), options)
        gradients = torch.autograd.grad(y, leaves, dy)
        return {"y": y} | {f"d_{name}": gradient for name, gradient in zip(tensors, gradients, strict=True)}
