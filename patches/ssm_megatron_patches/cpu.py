"""Lets megatron-core, which names CUDA throughout, run on the CPU.

torch itself must go on seeing no CUDA, so `is_available` is left alone. A `TorchFunctionMode` cannot do this
job: it is not active when recompute reruns a forward.
"""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ssm_megatron_patches.registry import Patch

_CPU = torch.device("cpu")
_FACTORIES = ("arange", "empty", "empty_like", "full", "ones", "rand", "randn", "tensor", "zeros", "zeros_like")


def patches() -> list[Patch]:
    # Both of these remember torch's factory functions, and must remember the real ones.
    import torch._dynamo
    import torch.utils._device

    torch.utils._device._device_constructors()
    return _PATCHES


def _replace(replacement: Any) -> Callable[[Any], Any]:
    return lambda original: replacement


def _factory_on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def create(*arguments: Any, **options: Any) -> torch.Tensor:
        options.pop("pin_memory", None)
        if "device" in options and str(options["device"]).startswith("cuda"):
            options["device"] = _CPU
        return factory(*arguments, **options)

    return create


def _cuda_type_names(original: Callable[..., Any]) -> Callable[..., Any]:
    def type_name(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        result = original(tensor, *arguments, **options)
        if isinstance(result, str) and sys._getframe(1).f_globals.get("__name__", "").startswith("megatron."):
            return result.replace("torch.", "torch.cuda.", 1)
        return result

    return type_name


def _quiet_fork(fork: Callable[..., Any]) -> Callable[..., Any]:
    @contextlib.contextmanager
    def forked(*arguments: Any, **options: Any) -> Iterator[None]:
        logger = logging.getLogger(_RANDOM)
        logger.addFilter(expected := lambda record: "CPU RNG state changed" not in record.getMessage())
        try:
            with fork(*arguments, **options):
                yield
        finally:
            logger.removeFilter(expected)

    return forked


def _ignore(*arguments: Any, **options: Any) -> None:
    pass


class _Stream:
    """CPU work is done when its call returns, so there is nothing to order or wait for. It is its own event."""

    synchronize = wait_stream = _ignore

    def record_event(self) -> "_Stream":
        return self


_STREAMS = "pipeline sends and the MoE's token dispatcher order their work on streams"
_RANDOM = "megatron.core.tensor_parallel.random"
_GENERATOR = "Megatron seeds, forks and restores the CUDA generator"

_PATCHES = [
    Patch("torch.cuda:current_device", _replace(lambda: _CPU), "Megatron allocates on the current CUDA device"),
    *(Patch(f"torch:{name}", _factory_on_cpu, "Megatron passes device='cuda' and pin_memory") for name in _FACTORIES),
    Patch("torch:Tensor.cuda", _replace(lambda tensor, *_, **__: tensor), "Megatron moves tied embeddings to CUDA"),
    Patch("torch:Tensor.type", _cuda_type_names, "Megatron's optimizer and clipping accept only CUDA type names"),
    Patch("torch.cuda:synchronize", _replace(_ignore), "pipeline sends and checkpoint writes wait for the device"),
    Patch("torch.cuda:Stream", _replace(_Stream), _STREAMS),
    Patch("torch.cuda:current_stream", _replace(lambda *_: _Stream()), _STREAMS),
    Patch("torch.cuda:stream", _replace(contextlib.nullcontext), _STREAMS),
    Patch("torch.cuda:manual_seed", _replace(torch.default_generator.manual_seed), _GENERATOR),
    Patch("torch.cuda:get_rng_state", _replace(lambda *_, **__: torch.get_rng_state()), _GENERATOR),
    Patch(f"{_RANDOM}:_get_cuda_rng_state", _replace(lambda *_, **__: torch.get_rng_state()), _GENERATOR),
    Patch(f"{_RANDOM}:_set_cuda_rng_state", _replace(lambda state, *_, **__: torch.set_rng_state(state)), _GENERATOR),
    Patch(f"{_RANDOM}:CudaRNGStatesTracker.fork", _quiet_fork, "it warns whenever the CPU generator is used"),
    Patch("torch._dynamo:config.disable", _replace(True), "Megatron's fusions would need a C++ compiler"),
]
