"""Forward plus backward of each scan. A peer's function gets the same values and does the same work as ours."""

import importlib
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention
from transformers.models.mamba.modeling_mamba import mamba_selective_scan
from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

from benchmarks.cpu.contest import Contest, Pass
from benchmarks.figures import Figure, Record
from benchmarks.filter_and_fft import filter_and_fft
from ssm_megatron import ops

Inputs = dict[str, Tensor]
Operator = Callable[..., Tensor]


def run(record: Record) -> None:
    torch.manual_seed(0)
    contest, inputs = ssd(*((70, 2, 8, 16) if record.toy else (2048, 24, 64, 128)))
    record.add(_saved(contest, inputs, _our_ssd, partial(_their_ssd, 64)))
    record.add(contest.time(1 if record.toy else 5))
    record.add(selective_scan(*((40, 8, 4) if record.toy else (1024, 768, 16))).time(1 if record.toy else 15))
    for is_complex in (True, False):
        contest = modal_conv(*((150, 4, 3) if record.toy else (8192, 256, 16)), is_complex)
        record.add(contest.time(1 if record.toy else 5))
    delta_rules(record)


def delta_rules(record: Record) -> None:
    """transformers' rule for Kimi holds a chunk's length times the keys' size, so it gets a smaller problem."""
    for by_channel, shape in ((False, (2048, 16, 32, 128)), (True, (1024, 8, 8, 128))):
        contest, inputs = delta_rule(*((40, 2, 2, 8) if record.toy else shape), by_channel)
        record.add(_saved(contest, inputs, _our_delta_rule, partial(_their_delta_rule, 64)))
        record.add(contest.time(1 if record.toy else 3))


def ssd(length: int, heads: int, head_dim: int, state: int) -> tuple[Contest, Inputs]:
    inputs = {
        "x": torch.randn(1, length, heads, head_dim),
        "dt": torch.randn(1, length, heads),
        "A": -torch.empty(heads).uniform_(1, 16),
        "B": torch.randn(1, length, 1, state),
        "C": torch.randn(1, length, 1, state),
        "D": torch.randn(heads),
        "dt_bias": _log_uniform(1e-3, 1e-1, heads).expm1().log(),
    }
    dy = torch.randn_like(inputs["x"])
    theirs = {f"chunk {size}": _pass(partial(_their_ssd, size), inputs, dy) for size in (16, 32, 64, 128, 256)}
    case = f"{length:,} tokens, {heads} heads of {head_dim}, state {state}"
    return Contest("SSD", case, _pass(_our_ssd, inputs, dy), "transformers", theirs, 2), inputs


def _our_ssd(**inputs: Tensor) -> Tensor:
    return ops.ssd(**inputs, dt_softplus=True, backend="torch")[0]  # type: ignore[arg-type]


def _their_ssd(chunk_size: int, x: Tensor, **inputs: Tensor) -> Tensor:
    return mamba2_chunk_scan(x, **inputs, chunk_size=chunk_size, dt_softplus=True)


def delta_rule(length: int, key_heads: int, heads: int, size: int, by_channel: bool) -> tuple[Contest, Inputs]:
    inputs = {
        **{name: torch.randn(1, length, key_heads, size) for name in ("q", "k")},
        "v": torch.randn(1, length, heads, size),
        "beta": torch.randn(1, length, heads).sigmoid(),
        "log_decay": -_log_uniform(1e-3, 1e-1, 1, length, heads, *[size] * by_channel),
    }
    dy = torch.randn_like(inputs["v"])
    name, sizes = ("Kimi Delta Attention", (16, 32, 64)) if by_channel else ("Gated delta rule", (64, 128, 256, 512))
    theirs = {f"chunk {chunk}": _pass(partial(_their_delta_rule, chunk), inputs, dy) for chunk in sizes}
    case = f"{length:,} tokens, {key_heads} key and {heads} value heads of {size}"
    return Contest(name, case, _pass(_our_delta_rule, inputs, dy), "transformers", theirs, 2), inputs


def _our_delta_rule(**inputs: Tensor) -> Tensor:
    return ops.delta_rule(**inputs, normalize_qk=True, backend="torch")[0]  # type: ignore[arg-type]


def _their_delta_rule(chunk_size: int, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor) -> Tensor:
    rule = chunk_kimi_delta_attention if log_decay.dim() == 4 else torch_chunk_gated_delta_rule
    return rule(q, k, v, g=log_decay, beta=beta, chunk_size=chunk_size, use_qk_l2norm_in_kernel=True)[0]


def _saved(contest: Contest, inputs: Inputs, our_scan: Operator, at_chunk_64: Operator) -> Figure:
    ours, theirs = (_saved_bytes(scan, inputs) / 2**20 for scan in (our_scan, at_chunk_64))
    size = sum(tensor.nbytes for tensor in inputs.values()) / 2**20
    note = f"transformers at chunk 64: {theirs:.3g} MiB"
    name = f"{contest.name}, saved for backward"
    return Figure(name, contest.case, "MiB", ours, "its inputs", size, "ours/theirs", ("<=", 2), note)


def selective_scan(length: int, channels: int, state: int) -> Contest:
    importlib.import_module("mambapy.pscan")  # without it, transformers would silently take its token loop
    inputs = {
        **{name: torch.randn(1, length, channels) for name in ("x", "dt", "z")},
        **{name: torch.randn(1, length, state) for name in ("B", "C")},
        "A": -torch.empty(channels, state).uniform_(1, 16),
        "D": torch.randn(channels),
        "dt_bias": _log_uniform(1e-3, 1e-1, channels).expm1().log(),
    }
    dy = torch.randn_like(inputs["x"])

    def ours(**inputs: Tensor) -> Tensor:
        return ops.selective_scan(**inputs, dt_softplus=True, backend="torch")[0]  # type: ignore[arg-type]

    def peer(x: Tensor, dt: Tensor, z: Tensor, B: Tensor, C: Tensor, A: Tensor, D: Tensor, dt_bias: Tensor) -> Tensor:
        options = {"delta_bias": dt_bias, "delta_softplus": True, "use_mambapy": True}
        return mamba_selective_scan(x.mT, dt.mT, A, B.mT, C.mT, D, z.mT, **options).mT

    case = f"{length:,} tokens, {channels} channels, state {state}"
    theirs = _in_both_layouts(peer, inputs, dy, ("x", "dt", "z"))
    return Contest("Selective scan", case, _pass(ours, inputs, dy), "transformers with mambapy", theirs, 5)


def modal_conv(length: int, channels: int, modes: int, is_complex: bool) -> Contest:
    # No tap underflows, which would slow the peer's exponentials. The angles are multiples of 1/256, whose
    # products with a position are exact: otherwise the peer's rounding would exceed the tolerance.
    log_poles = -_log_uniform(1e-3, 1e-2, channels, modes)
    if is_complex:
        log_poles = torch.complex(log_poles, torch.randint(-804, 805, log_poles.shape) / 256)
    inputs = {"x": torch.randn(1, length, channels), "log_poles": log_poles, "residues": torch.randn_like(log_poles)}
    inputs["D"], dy = torch.randn(channels), torch.randn_like(inputs["x"])

    def ours(**inputs: Tensor) -> Tensor:
        return ops.modal_conv(**inputs, backend="torch")[0]  # type: ignore[arg-type]

    case = f"{length:,} tokens, {channels} channels, {modes} {'complex' if is_complex else 'real'} modes"
    theirs = _in_both_layouts(filter_and_fft, inputs, dy, ("x",))
    return Contest("Modal convolution", case, _pass(ours, inputs, dy), "filter plus FFT", theirs, 30)


def _log_uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(math.log(low), math.log(high)).exp()


def _pass(operator: Operator, inputs: Inputs, dy: Tensor) -> Pass:
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}

    def forward_and_backward() -> Inputs:
        y = operator(**leaves)
        gradients = torch.autograd.grad(y, list(leaves.values()), dy)
        found = {"y": y.detach()} | {f"d_{name}": d for name, d in zip(leaves, gradients, strict=True)}
        return {name: torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for name, t in found.items()}

    return forward_and_backward


def _in_both_layouts(operator: Operator, inputs: Inputs, dy: Tensor, wide: tuple[str, ...]) -> dict[str, Pass]:
    """These peers were written for [B,C,L], so they may also have their tensors stored that way, at no charge."""
    transposed = inputs | {name: inputs[name].mT.contiguous().mT for name in wide}
    return {
        "channels last": _pass(operator, inputs, dy),
        "tokens last": _pass(operator, transposed, dy.mT.contiguous().mT),
    }


def _saved_bytes(operator: Operator, inputs: Inputs) -> int:
    """Of the storages that autograd holds after forward, each once."""
    held = {}

    def note(tensor: Tensor) -> Tensor:
        held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        operator(**{name: tensor.detach().requires_grad_() for name, tensor in inputs.items()})
    return sum(storage.nbytes() for storage in held.values())
