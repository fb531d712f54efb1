"""Lets a model run on the meta device, allocating as it would on a GPU. `plan` measures it there."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ssm_megatron.ops import dispatch
from ssm_megatron.ops.attention.varlen import repeat_groups
from ssm_megatron.ops.backends.interface import Request
from ssm_megatron.platforms import META
from ssm_megatron_patches import _for_this_megatron, cpu, optional, redirection
from ssm_megatron_patches.declaration import Patch
from ssm_megatron_patches.deferred import install_with_deferred
from ssm_megatron_patches.redirection import ignore, replace
from ssm_megatron_patches.registry import Handle


def adapt_to_meta() -> Handle:
    """In place of `adapt`, whatever devices the machine has."""
    patches = [
        *optional.PATCHES,
        *cpu.patches(),
        *redirection.of_torch(META),
        *redirection.of_megatron(META),
        *_attention_patches(),
        Patch("ssm_megatron.mcore.loss:_summarize", replace(_summaries), "compiled, it allocates only its results"),
        Patch("ssm_megatron.mcore.loss:_overwrite_with_gradient", replace(ignore), "compiled, it allocates nothing"),
        *([] if isinstance(dispatch.load("triton"), str) else _triton_patches()),
    ]
    last_of_each = {patch.target: patch for patch in patches}
    return install_with_deferred(_for_this_megatron(list(last_of_each.values())), allow_clashes=True)


def _attention_patches() -> list[Patch]:
    kernels, reason = "ssm_megatron.ops.attention.varlen", "on the meta device, attention would hold its scores"
    return [
        Patch(f"{kernels}:takes_flash", replace(_takes_flash), reason),
        Patch(f"{kernels}:takes_efficient", replace(lambda query, dropout: not dropout), reason),
        Patch(f"{kernels}:_flash", replace(_flash), reason),
        Patch(f"{kernels}:_efficient", replace(_efficient), reason),
        Patch("ssm_megatron.mixers.attention.core:_scaled_dot_product", replace(_scaled_dot_product), reason),
    ]


def _summaries(logits: Tensor, columns: Tensor) -> tuple[Tensor, ...]:
    return tuple(logits.new_empty(len(logits), dtype=torch.float32) for _ in range(3))


def _triton_patches() -> list[Patch]:
    reason = "the Triton backend makes its buffers on the meta device, and launches nothing"
    return [
        Patch("ssm_megatron.ops.dispatch:PREFERRED", lambda preferred: preferred | {"meta": "triton"}, reason),
        Patch("ssm_megatron.ops.backends.triton:declines", _as_on_a_gpu, reason),
        Patch("ssm_megatron.ops.backends.triton.tiles:INTERPRETED", replace(False), reason, rebinds=False),
        Patch("triton.runtime.jit:KernelInterface.__getitem__", replace(lambda kernel, grid: ignore), reason),
    ]


def _as_on_a_gpu(declines: Callable[[Request], str | None]) -> Callable[[Request], str | None]:
    @functools.wraps(declines)
    def ask(request: Request) -> str | None:
        return declines(request._replace(device_type="cuda"))

    return ask


def _takes_flash(query: Tensor, key: Tensor, dropout: float) -> bool:
    return query.dtype in (torch.float16, torch.bfloat16) and query.shape[-1] <= 256


def _flash(query: Tensor, key: Tensor, value: Tensor, *unused: Any) -> Tensor:
    return _FusedAttention.apply(query, key, value)


def _efficient(query: Tensor, key: Tensor, value: Tensor, *unused: Any) -> Tensor:
    return _flash(query, *(repeat_groups(t[None], query.shape[1]).squeeze(0) for t in (key, value)))


def _scaled_dot_product(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
    return _flash(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)).transpose(1, 2)


class _FusedAttention(torch.autograd.Function):
    """What a fused kernel allocates for [...,heads,P], with the buffers that its backward holds inside."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = query.new_empty(query.shape)
        ctx.save_for_backward(query, key, value, output, query.new_empty(query.shape[:-1], dtype=torch.float32))
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        query, key, value, *_ = ctx.saved_tensors
        buffers = [query.new_empty(query.shape, dtype=torch.float32)]
        if key.shape[-2] != query.shape[-2]:  # the gradients of keys and values, before a group's are summed
            buffers.append(key.new_empty(2, *key.shape[:-2], *query.shape[-2:]))
        return tuple(t.new_empty(t.shape) for t in (query, key, value))
