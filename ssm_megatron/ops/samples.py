"""Small problems that the doctor solves on a device and compares with the reference.

Each operator's folder has a sample.py, whose `problems(draw, length)` returns its own by name. The name of an
operator's second problem adds a comma and what sets it apart. A good one has slow decay and several chunks.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ssm_megatron.ops.backends import Backend
from ssm_megatron.parallel import ContextParallel

Draw = Callable[..., Tensor]  # from sizes to random values


@dataclass(frozen=True)
class Problem:
    """A call of an operator that treats each token alone."""

    operator: Callable[..., Any]
    tokens: dict[str, Tensor]  # [B,L,...], which take the type under test
    parameters: dict[str, Tensor] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)

    def solve(
        self, backend: str | Backend, device: torch.device, dtype: torch.dtype, cp: ContextParallel | None = None
    ) -> dict[str, Tensor]:
        """Outputs and gradients. With `cp`, this rank's shard of them."""
        wide = torch.promote_types(dtype, torch.float32)
        own = (lambda whole: whole) if cp is None else cp.shard
        leaves = {name: own(t).to(dtype) for name, t in self.tokens.items()}
        leaves |= {name: t.to(wide) for name, t in self.parameters.items()}
        leaves = {name: t.detach().to(device).requires_grad_() for name, t in leaves.items()}
        result = self.operator(**leaves, **self.options, **({} if cp is None else {"cp": cp}), backend=backend)
        outputs = dict(zip(("y", "state"), result if isinstance(result, tuple) else (result,), strict=False))
        outputs = {name: t for name, t in outputs.items() if t is not None}

        draw, (rows, length) = _draws(1), next(iter(self.tokens.values())).shape[:2]
        directions = [own(draw(rows, length, *t.shape[2:])) if n == "y" else draw(*t.shape) for n, t in outputs.items()]
        directions = [d.to(t.dtype).to(device) for d, t in zip(directions, outputs.values(), strict=True)]
        gradients = torch.autograd.grad(list(outputs.values()), list(leaves.values()), directions)
        return outputs | {f"d_{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}

    def truth(self) -> dict[str, Tensor]:
        return self.solve("reference", torch.device("cpu"), torch.float64)


@dataclass(frozen=True)
class SequenceProblem(Problem):
    """A call of an operator that mixes tokens. The doctor also runs it packed, and over context ranks."""

    state: tuple[int, ...] | None = None  # the shape of one sequence's, if it has one

    def packed(self, edges: list[int]) -> Problem:
        """The first row as several documents, with entering and leaving states."""
        parameters, options = self.parameters, self.options | {"cu_seqlens": edges}
        if self.state is not None:
            parameters = parameters | {"state": _draws(2)(len(edges) - 1, *self.state)}
            options["return_state"] = True
        return Problem(self.operator, {name: t[:1] for name, t in self.tokens.items()}, parameters, options)

    def step(self, operator: Callable[..., Any], token: int | slice = 0, **options: Any) -> "Step":
        """A decode step on one token of each row."""
        assert self.state is not None
        tokens = {name: t[:, token] for name, t in self.tokens.items()}
        return Step(operator, tokens, self.parameters | {"state": _draws(2)(3, *self.state)}, options)


class Step(Problem):
    """A decode step of two sequences, which changes two of three states in place and has no gradients."""

    def solve(
        self, backend: str | Backend, device: torch.device, dtype: torch.dtype, cp: ContextParallel | None = None
    ) -> dict[str, Tensor]:
        wide = torch.promote_types(dtype, torch.float32)
        given = {name: t.to(dtype).to(device) for name, t in self.tokens.items()}
        given |= {name: t.to(wide, copy=True).to(device) for name, t in self.parameters.items()}
        y = self.operator(**given, **self.options, slots=torch.tensor([2, 0], device=device), backend=backend)
        return {"y": y, "state": given["state"]}


def every_problem(length: int) -> dict[str, Problem]:
    """Of all operators, with `length` tokens in each row of a `SequenceProblem`."""
    found: dict[str, Problem] = {}
    for path in sorted(Path(__file__).parent.glob("*/sample.py")):
        found |= importlib.import_module(f"{__package__}.{path.parent.name}.sample").problems(_draws(0), length)
    return found


def _draws(seed: int) -> Draw:
    """Multiples of 1/32, which every type under test holds exactly."""
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: (torch.randn(shape, generator=generator, device="cpu") * 32).round() / 32
