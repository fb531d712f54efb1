"""Keeps tables safe for CUDA graphs. A graph holds their addresses, but no reference that would keep them alive."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import torch

Arguments = ParamSpec("Arguments")
Tables = TypeVar("Tables")

# Nothing tells us when a graph is destroyed, so these stay for good.
_captured: dict[int, object] = {}


def is_traced() -> bool:
    """By `torch.compile`, or by `torch.export`, which by default runs the Python itself on fake tensors."""
    return torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting()


def _makes_fake_tensors() -> bool:
    if torch.compiler.is_dynamo_compiling():
        return False
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_capturing() -> bool:
    if torch.compiler.is_dynamo_compiling():
        return False
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_capture(device: torch.device, what: str) -> None:
    if device.type == "cuda" and is_capturing():
        raise RuntimeError(f"a CUDA graph cannot capture {what}")


def kept_if_captured(tables: Tables) -> Tables:
    if is_capturing():
        _captured[id(tables)] = tables
    return tables


def table_cache(size: int) -> Callable[[Callable[Arguments, Tables]], Callable[Arguments, Tables]]:
    """`lru_cache` for whatever holds tensors on a device. An entry that a graph has used outlives its eviction."""

    def decorate(build: Callable[Arguments, Tables]) -> Callable[Arguments, Tables]:
        recent = cast(Callable[Arguments, Tables], functools.lru_cache(size)(build))

        @functools.wraps(build)
        def cached(*arguments: Arguments.args, **named: Arguments.kwargs) -> Tables:
            if _makes_fake_tensors():  # a later real call would read a fake table as arbitrary memory
                return build(*arguments, **named)
            return kept_if_captured(recent(*arguments, **named))

        return cached

    return decorate
