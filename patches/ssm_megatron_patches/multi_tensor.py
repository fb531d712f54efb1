"""Gives Megatron's optimizer a few launches for all parameters, where it has several for each."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ssm_megatron import platforms
from ssm_megatron_patches.declaration import Patch


def _norm_on_device(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def norm(chunk_size: int, noop_flag: Tensor, tensor_lists: list[list[Tensor]], *rest: Any) -> Any:
        if not (tensors := list(itertools.chain(*tensor_lists))):
            return original(chunk_size, noop_flag, tensor_lists, *rest)
        return platforms.of(tensors[0].device).norm(tensors).reshape(1), None

    return norm


def _scale_together(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def scale_all(chunk_size: int, noop_flag: Tensor, tensor_lists: list[list[Tensor]], scale: float) -> None:
        sources, targets = tensor_lists
        if sources and sources is targets:
            torch._foreach_mul_(targets, scale)
        elif sources and scale == 1:
            torch._foreach_copy_(targets, sources)
        else:
            original(chunk_size, noop_flag, tensor_lists, scale)

    return scale_all


def _copy_together(copy: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(copy)
    def wrapper(self: Any) -> None:
        if not _has_plain_shards(self):
            copy(self)
        # A shard is a view of its parameter, so the float32 ones have been updated in place.
        elif targets := list(itertools.chain(*self.shard_float16_groups)):
            with torch.no_grad():
                torch._foreach_copy_(targets, list(itertools.chain(*self.shard_fp32_from_float16_groups)))

    return wrapper


def _has_plain_shards(distributed: Any) -> bool:
    special = ("use_megatron_fsdp", "fp8_param_gather", "fp4_param_gather")
    if distributed.is_stub_optimizer or any(getattr(distributed.ddp_config, name, False) for name in special):
        return False
    parameters = itertools.chain(*distributed.model_float16_groups)
    is_quantized = any(type(parameter) is not torch.nn.Parameter for parameter in parameters)
    return not (is_quantized or distributed.config.use_precision_aware_optimizer)


PATCHES = [
    Patch(
        "megatron.core.utils:local_multi_tensor_l2_norm",
        _norm_on_device,
        "it reads each gradient's norm on the host",
        signature="chunk_size, noop_flag, tensor_lists",
    ),
    Patch(
        "megatron.core.utils:local_multi_tensor_scale",
        _scale_together,
        "it launches two kernels for each gradient",
        signature="chunk_size, noop_flag, tensor_lists, scale",
    ),
    Patch(
        "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer._copy_main_params_to_model_params",
        _copy_together,
        "it launches a kernel for each parameter",
        signature="self",
    ),
]
