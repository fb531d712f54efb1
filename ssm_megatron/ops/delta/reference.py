"""The definition, one token at a time."""

import torch
from torch import Tensor

from ssm_megatron.ops.backends.loop_scan import LoopScan
from ssm_megatron.ops.delta.interface import NORM_EPS, DeltaInputs, DeltaOptions
from ssm_megatron.parallel.segments import Span


def delta_loop(
    inputs: DeltaInputs, options: DeltaOptions, span: Span, state: Tensor | None, outputs: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The matrix that multiplies the entering state is what the same steps make of the identity, with no values."""
    tokens = (span.row, slice(span.start, span.end))
    v, q, k, beta = (t[tokens] for t in inputs[:4] if t is not None)
    (heads, value_size), (groups, key_size) = v.shape[1:], k.shape[1:]
    if options.normalize_qk:
        q, k = (t / torch.sqrt(t.square().sum(-1, keepdim=True) + NORM_EPS) for t in (q, k))
    q, k = (t.repeat_interleave(heads // groups, 1)[..., None] for t in (q, k))
    decays = torch.ones_like(beta) if inputs.log_decay is None else inputs.log_decay[tokens].exp()

    if state is None:
        state = v.new_zeros(heads, key_size, value_size)
    matrix = torch.eye(key_size, dtype=v.dtype, device=v.device).expand(heads, -1, -1)
    read = [v.new_zeros(0, heads, value_size)]
    for q_t, k_t, v_t, beta_t, decay in zip(q, k, v[:, :, None], beta[..., None, None], decays, strict=True):
        state = decay.reshape(heads, -1, 1) * state
        state = state + beta_t * k_t * (v_t - (k_t * state).sum(1, keepdim=True))
        read.append(options.scale * (q_t * state).sum(1)[None])
        if not outputs:
            matrix = decay.reshape(heads, -1, 1) * matrix
            matrix = matrix - beta_t * k_t * (k_t * matrix).sum(1, keepdim=True)
    return torch.cat(read), state, matrix


_scan = LoopScan(delta_loop)
forward, backward = _scan.forward, _scan.backward
