"""A small random problem for each operator, with slow decay, several chunks and several documents."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ssm_megatron import ops
from ssm_megatron.ops import swiglu
from ssm_megatron.ops.attention.operator import causal_attention
from ssm_megatron.parallel import ContextParallel
from ssm_megatron.parallel.context import locate_tokens

LENGTH, _EDGES = 144, [0, 3, 131, 144]


@dataclass(frozen=True)
class Problem:
    operator: Callable[..., Any]
    tokens: dict[str, Tensor]  # [B,L,...], which take the type under test
    parameters: dict[str, Tensor] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)

    def solve(
        self, backend: str, device: torch.device, dtype: torch.dtype, cp: ContextParallel | None = None
    ) -> dict[str, Tensor]:
        """Outputs and gradients. With `cp`, this rank's share of them."""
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


class Step(Problem):
    """A decode step, which changes its state in place and has no gradients."""

    def solve(
        self, backend: str, device: torch.device, dtype: torch.dtype, cp: ContextParallel | None = None
    ) -> dict[str, Tensor]:
        wide = torch.promote_types(dtype, torch.float32)
        given = {name: t.to(dtype).to(device) for name, t in self.tokens.items()}
        given |= {name: t.to(wide, copy=True).to(device) for name, t in self.parameters.items()}
        y = self.operator(**given, **self.options, slots=torch.tensor([2, 0], device=device), backend=backend)
        return {"y": y, "state": given["state"]}


def _draws(seed: int) -> Callable[..., Tensor]:
    """Multiples of 1/32, which every type under test holds exactly."""
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: (torch.randn(shape, generator=generator, device="cpu") * 32).round() / 32


def _attention(
    query: Tensor, key: Tensor, value: Tensor, backend: str, cu_seqlens: Any = None, cp: ContextParallel | None = None
) -> Tensor:
    if backend != "reference":
        return causal_attention(query, key, value, locate_tokens(query, cu_seqlens, cp), backend=backend)
    length = query.shape[1]
    seen = torch.block_diag(
        *(torch.ones(b - a, b - a).tril() for a, b in itertools.pairwise(cu_seqlens or [0, length]))
    )
    key, value = (t.repeat_interleave(query.shape[2] // t.shape[2], 2) for t in (key, value))
    scores = torch.einsum("bihp,bjhp->bhij", query, key) / query.shape[-1] ** 0.5
    return torch.einsum(
        "bhij,bjhp->bihp", scores.masked_fill(seen.to(scores.device) == 0, -torch.inf).softmax(-1), value
    )


def _long_conv(x: Tensor, taps: Tensor, backend: str, **sequence: Any) -> Tensor:
    if backend == "reference":
        return ops.causal_conv(x, taps.flip(1), backend=backend, **sequence)[0]
    return ops.long_conv(x, taps, backend=backend, **sequence)


def sequence_problems(length: int, packed: bool) -> dict[str, Problem]:
    """Packed ones also have entering and leaving states."""
    draw, rows = _draws(0), 1 if packed else 2
    documents: dict[str, Any] = {"cu_seqlens": _EDGES} if packed else {}

    def tokens(**shapes: tuple[int, ...]) -> dict[str, Tensor]:
        return {name: draw(rows, length, *shape) for name, shape in shapes.items()}

    def stateful(operator: Any, inputs: Any, parameters: Any, state: tuple[int, ...], **options: Any) -> Problem:
        entering = {"state": draw(len(_EDGES) - 1, *state)} if packed else {}
        return Problem(operator, inputs, parameters | entering, options | documents | {"return_state": packed})

    def scan_parameters(*rates: int) -> dict[str, Tensor]:
        return {"A": -0.1 * draw(*rates).exp(), "D": draw(rates[0]), "dt_bias": draw(rates[0]) - 2}

    ssd = tokens(x=(4, 16), z=(4, 16), dt=(4,), B=(2, 16), C=(2, 16))
    selective = tokens(x=(16,), z=(16,), dt=(16,), B=(8,), C=(8,))
    modes = {
        "log_poles": torch.stack([-0.02 * draw(4, 4).exp(), draw(4, 4)], -1),
        "residues": draw(4, 4, 2),
        "D": draw(16),
    }
    narrow, wide = {"weight": draw(16, 4), "bias": draw(16)}, {"weight": draw(2, 40) / 8}
    return {
        "causal_conv": stateful(ops.causal_conv, tokens(x=(16,)), narrow, (3, 16), activation="silu"),
        "causal_conv, 40 taps": stateful(ops.causal_conv, tokens(x=(16,)), wide, (39, 16)),
        "ssd": stateful(ops.ssd, ssd, scan_parameters(4), (4, 16, 16), dt_softplus=True, chunk_size=64),
        "selective_scan": stateful(ops.selective_scan, selective, scan_parameters(16, 8), (16, 8), dt_softplus=True),
        "modal_conv": stateful(ops.modal_conv, tokens(x=(16,)), modes, (16, 4, 2)),
        "long_conv": Problem(_long_conv, tokens(x=(8,)), {"taps": draw(8, 70) / 8}, documents),
        "attention": Problem(_attention, tokens(query=(4, 16), key=(2, 16), value=(2, 16)), {}, documents),
    }


def token_problems() -> dict[str, Problem]:
    draw = _draws(0)
    gated, weight = {"x": draw(2, 9, 64), "z": draw(2, 9, 64)}, {"weight": draw(64)}
    return {
        "gated_rms_norm, plain": Problem(ops.gated_rms_norm, {"x": gated["x"]}, weight),
        "gated_rms_norm, 4 groups": Problem(ops.gated_rms_norm, gated, weight, {"group_size": 16}),
        "gated_rms_norm, before the gate": Problem(ops.gated_rms_norm, gated, weight, {"norm_before_gate": True}),
        "swiglu": Problem(swiglu, {"pair": gated["x"]}),
    }


def step_problems() -> dict[str, Problem]:
    draw, whole = _draws(2), sequence_problems(1, packed=False)

    def step(operator: Any, name: str, place: Any, state: tuple[int, ...], **options: Any) -> Step:
        tokens = {key: t[:, place] for key, t in whole[name].tokens.items()}
        return Step(operator, tokens, whole[name].parameters | {"state": draw(3, *state)}, options)

    # Mamba-1 has a step and a rate for each channel, which is another path through the kernels.
    mamba1 = Step(
        ops.scan_update,
        {name: draw(2, 1, 16) for name in ("x", "z", "dt")} | {name: draw(2, 1, 8) for name in ("B", "C")},
        {name: t[None] for name, t in whole["selective_scan"].parameters.items()} | {"state": draw(3, 1, 16, 8)},
        {"dt_softplus": True},
    )
    return {
        "conv_update": step(ops.conv_update, "causal_conv", slice(1), (3, 16), activation="silu"),
        "scan_update": step(ops.scan_update, "ssd", 0, (4, 16, 16), dt_softplus=True),
        "scan_update, Mamba-1": mamba1,
        "modal_update": step(ops.modal_update, "modal_conv", 0, (16, 4, 2)),
    }
