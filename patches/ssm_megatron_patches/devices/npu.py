"""Lets megatron-core run on an Ascend NPU.

torch-npu's `transfer_to_npu` would do much of this, but it cannot be undone, and it makes `Tensor.is_cuda` true.
Where it or MindSpeed is already loaded, only what they leave out is patched.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from ssm_megatron.platforms import NPU
from ssm_megatron_patches.declaration import Patch
from ssm_megatron_patches.devices import redirection
from ssm_megatron_patches.devices.redirection import answer_to, moved, replace
from ssm_megatron_patches.optional import mindspeed_is_loaded

# Those of `torch.cuda` that Megatron calls, and `torch.npu` has under the same name.
SAME_NAMES = (
    *("Event", "Stream", "current_stream", "default_stream", "is_current_stream_capturing", "set_stream", "stream"),
    *("empty_cache", "get_device_name", "mem_get_info", "memory_stats", "set_device", "synchronize"),
    *("max_memory_allocated", "max_memory_reserved", "memory_allocated", "memory_reserved"),
)


def patches() -> list[Patch]:
    if mindspeed_is_loaded():
        return []
    own = [
        *redirection.of_megatron(NPU),
        Patch("torch.distributed:all_reduce", _in_float32, "hccl reduces no float64", signature="tensor"),
        Patch(
            "megatron.core.optimizer.grad_scaler:MegatronGradScaler.inv_scale",
            replace(property(lambda scaler: scaler.scale.reciprocal())),
            "it inverts the loss scale in float64",
        ),
        Patch(
            "megatron.core.transformer.moe.router:Router._apply",
            _keeping_attributes,
            "its weight starts on the host, and without its attributes the TP ranks would not sum its gradient",
        ),
    ]
    if "torch_npu.contrib.transfer_to_npu" in sys.modules:
        return own
    asks = "Megatron asks whether it has an accelerator"
    return [
        *own,
        *redirection.of_torch(NPU),
        *(
            Patch(f"torch.cuda:{name}", replace(getattr(NPU.runtime, name)), "torch.npu serves it")
            for name in SAME_NAMES
        ),
        Patch("torch.cuda:is_available", answer_to("megatron.", lambda: True), asks),
        Patch("torch.cuda:device_count", answer_to("megatron.", NPU.device_count), asks),
        Patch("torch:Tensor.to", _to_npu, "Megatron moves tensors with to('cuda')"),
    ]


def _to_npu(to: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def move(tensor: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
        if "device" in options:
            options["device"] = moved(options["device"], NPU)
        elif arguments and isinstance(arguments[0], str | torch.device):
            arguments = (moved(arguments[0], NPU), *arguments[1:])
        return to(tensor, *arguments, **options)

    return move


def _keeping_attributes(apply: Callable[..., Any]) -> Callable[..., Any]:
    """Unless a device says that it can take over a host tensor, torch moves a parameter to it by making a new one."""

    @functools.wraps(apply)
    def wrapper(module: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
        before = dict(module.named_parameters())
        result = apply(module, *arguments, **options)
        for name, parameter in module.named_parameters():
            vars(parameter).update(vars(before[name]))
        return result

    return wrapper


def _in_float32(all_reduce: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(all_reduce)
    def wrapper(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        if tensor.dtype != torch.float64 or tensor.device.type != "npu":
            return all_reduce(tensor, *arguments, **options)
        work = all_reduce(narrow := tensor.float(), *arguments, **options)
        if work is not None:
            work.wait()
        tensor.copy_(narrow)
        return work

    return wrapper
