"""The delta rule in plain torch."""

import torch
from torch import Tensor

from ssm_megatron.ops.backends.interface import compute_dtype
from ssm_megatron.ops.backends.torch.slots import read_slots, write_slots, zero_padding
from ssm_megatron.ops.delta import reference
from ssm_megatron.ops.delta.interface import NORM_EPS, DeltaInputs, DeltaOptions

forward, backward = reference.forward, reference.backward


def step(state: Tensor, inputs: DeltaInputs, options: DeltaOptions, slots: Tensor | None) -> Tensor:
    v, q, k, beta, log_decay = inputs
    dtype = compute_dtype(state, *inputs)
    keys = torch.stack([k.to(dtype), q.to(dtype)], 2)
    if options.normalize_qk:
        keys *= keys.square().sum(-1, keepdim=True).add_(NORM_EPS).rsqrt_()
    k, q = keys.repeat_interleave(v.shape[1] // k.shape[1], 1).split(1, 2)  # [B,H,1,K]

    old = read_slots(state, slots)
    new = old.to(dtype, copy=True) if log_decay is None else old * log_decay.to(dtype).exp().reshape(*beta.shape, -1, 1)
    new.addcmul_(k.mT, (v[:, :, None] - k @ new).mul_(beta[..., None, None]))
    y = (q @ new).squeeze(2).mul_(options.scale)
    write_slots(state, slots, old, new)
    return zero_padding(y, slots).to(v.dtype)
