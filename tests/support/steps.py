"""Decode steps, as operators that a `Problem` of the whole sequence can be checked against."""

import torch

from ssm_megatron import ops
from support.problems import (
    TOLERANCE,
    assert_agree,
    conv_problem,
    delta_problem,
    mamba3_problem,
    modal_problem,
    selective_problem,
    ssd_problem,
)


def _selective(state, x, dt, A, B, C, z=None, D=None, dt_bias=None, **options):
    groups = B.shape[1] if B.dim() == 3 else 1
    x, dt, z, D, dt_bias = (None if t is None else t.unflatten(-1, (groups, -1)) for t in (x, dt, z, D, dt_bias))
    B, C = (t.reshape(len(t), groups, -1) for t in (B, C))
    heads = (state.unflatten(1, (groups, -1)), x, dt, A.unflatten(0, (groups, -1)))
    return ops.scan_update(*heads, B, C, z=z, D=D, dt_bias=dt_bias, **options).flatten(1)


_STEPS = {
    ops.causal_conv: lambda state, x, **rest: ops.conv_update(state, x[:, None], **rest)[:, 0],
    ops.ssd: ops.scan_update,
    ops.mamba3: ops.mamba3_update,
    ops.selective_scan: _selective,
    ops.modal_conv: ops.modal_update,
    ops.delta_rule: ops.delta_rule_update,
}
STEP_PROBLEMS = {
    "conv": conv_problem(2, 3),
    "conv-one-tap": conv_problem(2, 2, W=1, extras=False),
    "conv-wide": conv_problem(2, 2, C=72, W=40, G=2),
    "ssd": ssd_problem(2, 3, dt_limit=(0.05, 0.2)),
    "ssd-plain": ssd_problem(2, 2, H=3, P=24, G=1, N=20, extras=False),
    "mamba3": mamba3_problem(2, 2, extras=False),
    "mamba3-ranks": mamba3_problem(2, 2, H=1, P=20, N=130, F=33, R=3),
    "selective": selective_problem(2, 3),
    "modal-complex": modal_problem(2, 3),
    "modal-real": modal_problem(2, 2, C=20, G=20, pairs=False, extras=False),
    "delta": delta_problem(2, 3, H=4, G=2),
    "delta-channel": delta_problem(2, 2, H=3, V=24, G=3, K=20, decay="channel"),
    "delta-plain": delta_problem(2, 2, extras=False),
}


def stepper(problem, target, slots, used=None):
    """The cache, which is NaN outside `slots`, and a function that gives it one token of every row."""
    backend, device = target
    shared = {name: t.to(device) for name, t in problem.shared.items()}
    state = shared.pop("state")
    cache = state.new_full((5, *state.shape[1:]), torch.nan)
    cache[[slot for slot in slots if slot >= 0]] = state
    rows = torch.tensor([slot >= 0 for slot in slots]).cumsum(0).sub(1).clamp(min=0)
    tokens = {name: t[rows].to(device) for name, t in problem.tokens.items()}
    options = {name: value for name, value in problem.options.items() if name != "return_state"}
    options |= {"slots": torch.tensor(used or slots, device=device), "backend": backend}
    return cache, lambda at: _STEPS[problem.operator](
        cache, **{n: t[:, at] for n, t in tokens.items()}, **shared, **options
    )


def check_steps(problem, target, dtype=torch.float32):
    problem = problem.rounded(dtype)
    cache, step = stepper(problem, target, [3, -1, 1])
    y = torch.stack([step(token) for token in range(problem.tokens[problem.main].shape[1])], 1).cpu()
    truth = problem.truth()
    assert y.dtype == dtype and not y[1].any() and cache[[0, 2, 4]].isnan().all()
    assert_agree(
        {"y": y[::2], "leaving": cache[[3, 1]].cpu()}, {n: truth[n] for n in ("y", "leaving")}, TOLERANCE[dtype]
    )
