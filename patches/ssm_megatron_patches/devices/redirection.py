"""Points megatron-core, which names CUDA throughout, at another kind of device. Each device's module adds its needs.

torch itself must go on seeing no CUDA, so only Megatron is ever told otherwise. A `TorchFunctionMode` cannot do this
job: it is not active when recompute reruns a forward.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from ssm_megatron.platforms import Platform
from ssm_megatron_patches.declaration import Patch
from ssm_megatron_patches.devices import uneven

Wrap = Callable[[Any], Any]

RANDOM = "megatron.core.tensor_parallel.random"
_FACTORIES = ("arange", "empty", "empty_like", "full", "ones", "rand", "randn", "tensor", "zeros", "zeros_like")
_GENERATOR = "Megatron seeds, forks and restores the CUDA generator"
_NAME_DEVICES = (
    "core.models.common.embeddings.rotary_pos_embedding",
    "core.pipeline_parallel.schedules",
    "training.training",
    "training.logging.packed_sequence_stats",
)


def replace(replacement: Any) -> Wrap:
    """A function is wrapped, so that undoing one patch can tell its replacement from another's."""
    if inspect.isroutine(replacement):
        return lambda original: lambda *arguments, **options: replacement(*arguments, **options)
    return lambda original: replacement


def ignore(*arguments: Any, **options: Any) -> None:
    pass


def called_by(package: str) -> bool:
    return sys._getframe(2).f_globals.get("__name__", "").startswith(package)


def answer_to(package: str, answer: Callable[[], Any]) -> Wrap:
    """All other callers get the true answer."""

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def ask(*arguments: Any, **options: Any) -> Any:
            return answer() if called_by(package) else original(*arguments, **options)

        return ask

    return wrap


def moved(device: Any, platform: Platform) -> Any:
    return platform.current_device() if str(device).startswith("cuda") else device


def of_torch(platform: Platform) -> list[Patch]:
    # Both of these remember torch's factory functions, and must remember the real ones.
    import torch._dynamo
    import torch.utils._device

    torch.utils._device._device_constructors()
    group, device = functools.partial(_over_own_collectives, platform), platform.current_device
    return [
        Patch("torch.cuda:current_device", replace(device), "Megatron allocates on the current CUDA device"),
        *(
            Patch(
                f"torch:{name}", functools.partial(_factory, platform), "Megatron passes device='cuda' and pin_memory"
            )
            for name in _FACTORIES
        ),
        Patch(
            "torch:Tensor.cuda",
            replace(lambda tensor, _=None, non_blocking=False, **__: tensor.to(device(), non_blocking=non_blocking)),
            "Megatron moves models, batches and tied embeddings to CUDA",
        ),
        Patch("torch.distributed:init_process_group", group, "scripts ask for nccl"),
        Patch("torch.distributed:new_group", group, "scripts ask for nccl"),
        Patch("torch.cuda:manual_seed", replace(platform.manual_seed), _GENERATOR),
        Patch("torch.cuda:initial_seed", replace(platform.initial_seed), _GENERATOR),
        Patch("torch.cuda:get_rng_state", replace(lambda *_, **__: platform.get_rng_state()), _GENERATOR),
        Patch("torch.cuda:set_rng_state", replace(lambda state, *_, **__: platform.set_rng_state(state)), _GENERATOR),
    ]


def of_megatron(platform: Platform) -> list[Patch]:
    no_gpu = SimpleNamespace(name=platform.noun, major=0, minor=0, total_memory=0)
    asks = "megatron.training asks which NVIDIA GPU it has"
    return [
        Patch("torch:Tensor.type", _cuda_type_names, "Megatron's optimizer and clipping accept only CUDA type names"),
        Patch("torch.cuda:get_device_properties", answer_to("megatron.training", lambda: no_gpu), asks),
        Patch("torch.cuda:get_device_capability", answer_to("megatron.training", lambda: (0, 0)), asks),
        Patch("torch.cuda:device_memory_used", answer_to("megatron.training", lambda: 0), asks),
        Patch(f"{RANDOM}:_get_cuda_rng_state", replace(lambda *_, **__: platform.get_rng_state()), _GENERATOR),
        Patch(f"{RANDOM}:_set_cuda_rng_state", replace(lambda s, *_, **__: platform.set_rng_state(s)), _GENERATOR),
        Patch("torch._dynamo:config.disable", replace(True), "Megatron's fusions would need a compiler"),
        *uneven.PATCHES,
        Patch(
            "megatron.core.transformer.moe.token_dispatcher:maybe_move_tensor_to_cpu",
            replace(_on_the_host),
            "it turns only CUDA tensors into the arrays of sizes that the exchange between expert ranks needs",
            signature="tensor, as_numpy",
        ),
        Patch(
            "megatron.training.initialize:_warmup_jit_function",
            replace(ignore),
            "nothing is compiled, and on a CPU its draws would shift the initial values by the layout's shapes",
            on_import=True,
        ),
        *(
            Patch(
                f"megatron.{module}:torch",
                replace(_Torch(platform)),
                "it makes a CUDA device from the current one's index",
                only_if="MAKES_CUDA_DEVICES",
                on_import=True,
                rebinds=False,
            )
            for module in _NAME_DEVICES
        ),
    ]


def _on_the_host(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    if not isinstance(tensor, torch.Tensor):
        return tensor
    return tensor.cpu().numpy() if as_numpy else tensor.cpu()


def _factory(platform: Platform, factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def create(*arguments: Any, **options: Any) -> torch.Tensor:
        options.pop("pin_memory", None)
        if "device" in options:
            options["device"] = moved(options["device"], platform)
        return factory(*arguments, **options)

    return create


def _cuda_type_names(original: Callable[..., Any]) -> Callable[..., Any]:
    def type_name(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        result = original(tensor, *arguments, **options)
        if isinstance(result, str) and called_by("megatron."):
            return f"torch.cuda.{result.rpartition('.')[2]}"
        return result

    return type_name


def _over_own_collectives(platform: Platform, form: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(form)

    @functools.wraps(form)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        given = signature.bind(*arguments, **options).arguments
        if "nccl" in str(given.get("backend")):
            given.update(backend=platform.collectives, pg_options=None)
        given.pop("device_id", None)
        return form(**given)

    return wrapper


class _Torch:
    """torch as one module sees it. The real `torch.device` is a type, which cannot be replaced for all."""

    def __init__(self, platform: Platform) -> None:
        class DeviceType(type):
            def __instancecheck__(cls, value: Any) -> bool:
                return isinstance(value, torch.device)

            def __call__(cls, kind: Any, *index: Any) -> torch.device:
                return platform.current_device() if str(kind).startswith("cuda") else torch.device(kind, *index)

        self.device = DeviceType("device", (), {})

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)
