import math
from typing import Any

from torch import Tensor

from ssm_megatron.ops.arguments import Shapes
from ssm_megatron.ops.backends import Backend
from ssm_megatron.ops.backends.interface import compute_dtype
from ssm_megatron.ops.backends.splitting import Destinations
from ssm_megatron.ops.compiling import compilable, compilable_step, state_dtype
from ssm_megatron.ops.delta.interface import DeltaInputs, DeltaOptions
from ssm_megatron.ops.delta.transition import Dense
from ssm_megatron.ops.dispatch import Operator
from ssm_megatron.ops.sequence import Result, on_device, run_on_segments, run_scan
from ssm_megatron.parallel.boundaries import Boundaries
from ssm_megatron.parallel.context import ContextParallel, Placement

DELTA_RULE = Operator("delta_rule", __package__)
DELTA_RULE_UPDATE = Operator("delta_rule_update", __package__, ("torch", "triton"))


def _empty_state(sequences: int, k: Tensor, v: Tensor, **others: Any) -> Tensor:
    return v.new_empty(sequences, v.shape[2], k.shape[3], v.shape[3], dtype=state_dtype(k, v, *others.values()))


@compilable(_empty_state, like_output=lambda v, **others: v)
def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    log_decay: Tensor | None = None,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    chunk_size: int | None = None,
    state: Tensor | None = None,
    return_state: bool = False,
    cu_seqlens: Boundaries | None = None,
    mask: Tensor | None = None,
    cp: ContextParallel | None = None,
    backend: str | Backend = "auto",
    gradient_out: Destinations | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The delta rule. Returns (y [B,L,H,V] in the type of v, leaving state or None).

        S = exp(log_decay) S
        S = S + beta k (v - k . S)
        y = scale q . S

    q, k [B,L,G,K]; neighbouring value heads share a key head. v [B,L,H,V]. beta [B,L,H], from 0 to 2.
    log_decay is at most 0: [B,L,H] for Gated DeltaNet, [B,L,H,K] for Kimi Delta Attention, or None for no decay.
    state [S,H,K,V], returned in at least float32.
    `scale` defaults to K^-0.5. `normalize_qk` first divides q and k by sqrt(sum of squares + 1e-6). Without it, the
    state grows without bound unless beta |k|^2 is at most 2.
    `chunk_size` is the number of tokens between stored states. It changes speed and memory, not results.
    """
    shapes = Shapes("delta_rule")
    inputs = _checked(shapes, "B L", q, k, v, beta, log_decay)
    shapes.check_chunk_size(chunk_size)
    placement = shapes.locate(v, cu_seqlens, mask, cp)
    shapes.check_optional("state", state, "S H K V")
    gradient_out = shapes.check_destinations(gradient_out, "q", "k", "v")
    options = DeltaOptions(_checked_scale(shapes, scale), bool(normalize_qk), chunk_size, gradient_out)
    kernels = DELTA_RULE.select(backend, *inputs, state, state_size=shapes["K"])

    def scan(placement: Placement, **tokens: Tensor) -> Result:
        return run_scan(kernels, DeltaInputs(**tokens), options, Dense(), state, return_state, placement)

    # A summary and its matrix go out, and an entering state comes back.
    per_cut = shapes["H"] * shapes["K"] * (2 * shapes["V"] + shapes["K"]) * compute_dtype(*inputs, state).itemsize
    return run_on_segments(scan, inputs._asdict(), mask, placement, cp, per_cut)


@compilable_step
def delta_rule_update(
    state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    log_decay: Tensor | None = None,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    slots: Tensor | None = None,
    backend: str | Backend = "auto",
) -> Tensor:
    """One token of `delta_rule`, which advances `state` [S,H,K,V]. Returns y [B,H,V].

    q, k [B,G,K]. v [B,H,V]. beta [B,H]. log_decay [B,H], [B,H,K] or None.
    """
    shapes = Shapes("delta_rule_update")
    inputs = _checked(shapes, "B", q, k, v, beta, log_decay)
    shapes.check_slots(slots)
    shapes.check("state", state, "S H K V")
    options = DeltaOptions(_checked_scale(shapes, scale), bool(normalize_qk))
    kernels = DELTA_RULE_UPDATE.select(backend, *inputs, state, state_size=shapes["K"])
    with on_device(v.device):
        return kernels.step(state, inputs, options, slots)


def _checked(
    shapes: Shapes, tokens: str, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor | None
) -> DeltaInputs:
    shapes.check("q", q, f"{tokens} G K")
    shapes.check("k", k, f"{tokens} G K")
    shapes.check("v", v, f"{tokens} H V")
    shapes.check_divides("G", "H")
    shapes.check("beta", beta, f"{tokens} H")
    shapes.check_optional("log_decay", log_decay, f"{tokens} H", f"{tokens} H K")
    return DeltaInputs(v, q, k, beta, log_decay)


def _checked_scale(shapes: Shapes, scale: float | None) -> float:
    if scale is None:
        return shapes["K"] ** -0.5
    if isinstance(scale, bool) or not isinstance(scale, int | float) or not math.isfinite(scale):
        raise shapes.error(f"scale must be a finite number, not {scale!r}")
    return float(scale)
