"""Random problems with slow decay, and their comparison with the float64 reference."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from ssm_megatron import ops

TOLERANCE = {torch.float64: 1e-11, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}


@dataclass
class Problem:
    operator: Callable
    tokens: dict  # tensors that are [B,L,...]
    shared: dict  # parameters and the entering state
    options: dict = field(default_factory=dict)

    @property
    def main(self):
        """The name of the input that y is like."""
        return "x" if "x" in self.tokens else "v"

    def with_options(self, **options):
        return replace(self, options=self.options | options)

    def rounded(self, dtype):
        """Tokens in `dtype`, and the rest as a mixed-precision model holds them."""
        wide = torch.promote_types(dtype, torch.float32)
        tokens = {name: t.to(dtype) for name, t in self.tokens.items()}
        return replace(self, tokens=tokens, shared={name: t.to(wide) for name, t in self.shared.items()})

    def cotangents(self):
        generator = torch.Generator().manual_seed(99)
        dy = torch.randn(self.tokens[self.main].shape, generator=generator).bfloat16()  # exact in every type
        return dy, lambda leaving: torch.randn(leaving.shape, generator=generator).bfloat16()

    def solve(self, backend, device="cpu", cotangents=None):
        """Outputs, leaving state and every gradient, by name."""
        leaves = {name: t.detach().to(device).requires_grad_() for name, t in (self.tokens | self.shared).items()}
        before = {name: t.detach().clone() for name, t in leaves.items()}
        options = {name: v.to(device) if torch.is_tensor(v) else v for name, v in self.options.items()}
        result = self.operator(**leaves, **options, backend=backend)
        y, leaving = result if isinstance(result, tuple) else (result, None)
        assert (y.shape, y.dtype) == (leaves[self.main].shape, leaves[self.main].dtype)
        assert (leaving is not None) == bool(options.get("return_state"))

        dy, d_leaving = cotangents or self.cotangents()
        found, objective = {"y": y}, (y * dy.to(y)).sum()
        if leaving is not None:
            found["leaving"] = leaving
            if (weights := d_leaving(leaving)) is not None:
                objective = objective + (leaving * weights.to(leaving)).sum()
        gradients = torch.autograd.grad(objective, list(leaves.values()), materialize_grads=True)
        for name, tensor in leaves.items():
            torch.testing.assert_close(tensor, before[name], rtol=0, atol=0, equal_nan=True, msg=f"{name} changed")
        found |= {f"d_{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
        return {name: t.detach().cpu() for name, t in found.items()}

    def truth(self):
        by_definition = {name: value for name, value in self.options.items() if name not in ("method", "convolve")}
        return replace(self.rounded(torch.float64), options=by_definition).solve("reference")

    def check(self, target, dtype=torch.float32):
        problem = self.rounded(dtype)
        found = problem.solve(*target)
        assert_agree(found, problem.truth(), TOLERANCE[dtype])
        return found


def relative_error(found, expected):
    difference = (found.double() - expected.double()).norm().item()
    return difference / max(expected.double().norm().item(), 1e-30)


def assert_agree(found, expected, tolerance):
    assert {k: t.shape for k, t in found.items()} == {k: t.shape for k, t in expected.items()}
    errors = {name: relative_error(found[name], expected[name]) for name in expected}
    assert {name: error for name, error in errors.items() if not error <= tolerance} == {}


def assert_values(found, expected, tolerance=1e-5):
    expected = torch.tensor(expected, dtype=torch.float64).flatten()
    torch.testing.assert_close(found.detach().cpu().double().flatten(), expected, rtol=tolerance, atol=1e-12)


def boundaries(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def _draw(seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float64)


def _sequences(rows, length, documents, states):
    options = {"return_state": states}
    if documents is None:
        return rows, length, rows, options
    return 1, sum(documents), len(documents), options | {"cu_seqlens": boundaries(documents)}


def ssd_problem(rows=2, length=37, H=4, P=8, G=2, N=8, *, documents=None, states=True, extras=True, seed=0, **options):
    draw = _draw(seed)
    rows, length, sequences, common = _sequences(rows, length, documents, states)
    tokens = {"x": draw(rows, length, H, P), "dt": draw(rows, length, H)}
    tokens |= {"B": draw(rows, length, G, N), "C": draw(rows, length, G, N)}
    shared = {"A": -0.1 * draw(H).mul(0.7).exp()}
    if extras:
        tokens["z"] = draw(rows, length, H, P)
        shared |= {"D": draw(H, P) if seed % 2 else draw(H), "dt_bias": draw(H) * 0.5 - 2}
        common["dt_softplus"] = True
    else:
        tokens["dt"] = tokens["dt"].abs() * 0.2
    if states:
        shared["state"] = draw(sequences, H, P, N)
    return Problem(ops.ssd, tokens, shared, common | options)


def mamba3_problem(
    rows=2, length=37, H=2, P=4, G=1, N=8, F=3, R=None, *, documents=None, states=True, extras=True, seed=0, **options
):
    """Without `R`, odd seeds have two ranks, and even ones no dimension of ranks."""
    R = R or (2 if seed % 2 else None)
    draw, ranks = _draw(seed), [] if R is None else [R]
    rows, length, sequences, common = _sequences(rows, length, documents, states)
    tokens = {"x": draw(rows, length, *ranks, H, P), "angles": 2 * draw(rows, length, F)}
    tokens |= {"dt": 0.2 * draw(rows, length, H).abs(), "A": -0.1 * draw(rows, length, H).mul(0.7).exp()}
    tokens |= {name: draw(rows, length, *ranks, G, N) for name in "BC"} | {"trapezoid": draw(rows, length, H).sigmoid()}
    shared = {"state": draw(sequences, H, P * N + (R or 1) * (P + N))} if states else {}
    if extras:
        tokens["z"] = draw(*tokens["x"].shape)
        shared |= {"D": draw(H), "B_bias": draw(H, *ranks, N), "C_bias": draw(H, *ranks, N)}
    return Problem(ops.mamba3, tokens, shared, common | options)


def conv_problem(rows=2, length=37, C=6, W=4, G=None, *, documents=None, states=True, extras=True, seed=0, **options):
    draw = _draw(seed)
    rows, length, sequences, common = _sequences(rows, length, documents, states)
    shared = {"weight": draw(G or C, W) / math.sqrt(W)}
    if extras:
        shared["bias"] = draw(C)
        common["activation"] = "silu"
    if states:
        shared["state"] = draw(sequences, W - 1, C)
    return Problem(ops.causal_conv, {"x": draw(rows, length, C)}, shared, common | options)


def norm_problem(shape=(2, 9, 24), *, gate=True, bias=True, **options):
    draw = _draw(0)
    tokens = {"x": draw(*shape)} | ({"z": draw(*shape)} if gate else {})
    shared = {"weight": draw(shape[-1])} | ({"bias": draw(shape[-1])} if bias else {})
    return Problem(ops.gated_rms_norm, tokens, shared, options)


def selective_problem(rows=2, length=37, C=6, G=2, N=5, *, documents=None, states=True, extras=True, seed=0, **options):
    """Mamba-2's problem with heads of one channel, and a rate for each state element."""
    problem = ssd_problem(rows, length, C, 1, G, N, documents=documents, states=states, extras=extras, **options)
    tokens = {name: t.squeeze(3) if name in "xz" else t for name, t in problem.tokens.items()}
    tokens = {name: t[:, :, 0] if name in "BC" and G == 1 else t for name, t in tokens.items()}
    shared = {name: t[:, :, 0] if name == "state" else t for name, t in problem.shared.items()}
    shared["A"] = -0.1 * _draw(seed)(C, N).mul(0.7).exp()
    return Problem(ops.selective_scan, tokens, shared, problem.options)


def modal_problem(
    rows=2, length=37, C=6, G=3, N=3, *, pairs=True, documents=None, states=True, extras=True, seed=0, **options
):
    draw = _draw(seed)
    rows, length, sequences, common = _sequences(rows, length, documents, states)
    form = (N, 2) if pairs else (N,)
    sizes = -0.02 * draw(G, N).exp()
    shared = {"log_poles": torch.stack([sizes, draw(G, N)], -1) if pairs else sizes, "residues": draw(G, *form)}
    if extras:
        shared["D"] = draw(C)
    if states:
        shared["state"] = draw(sequences, C, *form)
    return Problem(ops.modal_conv, {"x": draw(rows, length, C)}, shared, common | options)


DECAYS = ("none", "head", "channel")


def delta_problem(
    rows=2, length=37, H=2, V=8, G=1, K=6, *, decay=None, documents=None, states=True, extras=True, seed=0, **options
):
    """Unless `decay` says otherwise, odd seeds have one for each channel, and even ones with `extras` for each head."""
    draw, decay = _draw(seed), decay or ("channel" if seed % 2 else "head" if extras else "none")
    rows, length, sequences, common = _sequences(rows, length, documents, states)
    tokens = {"v": draw(rows, length, H, V), "q": draw(rows, length, G, K), "k": draw(rows, length, G, K)}
    tokens["beta"] = 2 * torch.sigmoid(2 * draw(rows, length, H) - 3)  # mostly small, or few keys would erase all
    if decay != "none":
        tokens["log_decay"] = -0.01 * draw(rows, length, H, *[K] * (decay == "channel")).exp()
    if extras:
        common |= {"normalize_qk": True, "scale": 0.7}
    else:
        tokens["k"] = 0.9 * torch.nn.functional.normalize(tokens["k"], dim=-1)
    return Problem(ops.delta_rule, tokens, {"state": draw(sequences, H, K, V)} if states else {}, common | options)


def _long_conv(x, taps, backend, return_state, **common):
    """Its reference is the short convolution's token loop."""
    if backend == "reference":
        return ops.causal_conv(x, taps.flip(1), backend=backend, **common)[0]
    return ops.long_conv(x, taps, backend=backend, **common)


def long_conv_problem(rows=2, length=37, C=4, *, documents=None, **options):
    conv = conv_problem(rows, length, C, 15, (C + 1) // 2, documents=documents, states=False, extras=False, **options)
    return Problem(_long_conv, conv.tokens, {"taps": conv.shared["weight"]}, conv.options)


SEQUENCE_PROBLEMS = {
    "conv": conv_problem,
    "ssd": ssd_problem,
    "mamba3": mamba3_problem,
    "wide-conv": partial(conv_problem, C=8, W=20, G=2),
    "selective": selective_problem,
    "modal": modal_problem,
    "modal-fft": partial(modal_problem, method="fft"),
    "delta": delta_problem,
}


def unit_scan(x, **options):
    """y[t] = y[t-1] / 2 + x[t] for x [B,L]."""
    ones = torch.ones_like(x)[..., None]
    A = x.new_full((1,), -math.log(2))
    y, leaving = ops.ssd(x[..., None, None], ones, A, ones[..., None], ones[..., None], **options)
    return y[..., 0, 0], leaving


def unit_conv(x, **options):
    """Four taps of 1 for x [B,L]."""
    y, leaving = ops.causal_conv(x[..., None], x.new_ones(1, 4), **options)
    return y[..., 0], leaving


def largest_allocation(problem):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        problem.rounded(torch.float32).solve("torch")
    return max(event.self_cpu_memory_usage for event in profile.events())
