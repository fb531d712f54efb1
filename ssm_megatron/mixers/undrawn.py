"""Builds a model without initial values, where a checkpoint is about to replace them."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_DRAWN: ContextVar[tuple[str, ...]] = ContextVar("drawn", default=("",))  # how the names of those to draw begin
_RANDOM_FILLS = {Tensor.normal_, Tensor.uniform_, nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_}


@contextlib.contextmanager
def drawing_only(prefixes: Sequence[str]) -> Iterator[None]:
    """Parameters that are built within it hold anything, unless their keys begin with one of `prefixes`.

    Megatron's `perform_initialization=False` would not do, since it also leaves off the marks of tensor parallelism.
    """
    with _setting(tuple(prefixes)), _SkippingRandomFills():
        yield


def is_drawn(key: str) -> bool:
    return key.startswith(_DRAWN.get())


def building(prefix: str) -> contextlib.AbstractContextManager[None]:
    """For building the modules under `prefix`. Other libraries draw values before a parameter has a key."""
    return _setting(("",) if is_drawn(prefix) else ())


@contextlib.contextmanager
def _setting(prefixes: tuple[str, ...]) -> Iterator[None]:
    token = _DRAWN.set(prefixes)
    try:
        yield
    finally:
        _DRAWN.reset(token)


class _SkippingRandomFills(TorchFunctionMode):
    """Of parameters alone. Any other tensor may be one that no checkpoint holds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        skips = func in _RANDOM_FILLS and not is_drawn("")
        if skips and isinstance(tensor := args[0] if args else kwargs["tensor"], nn.Parameter):
            return tensor
        return func(*args, **kwargs or {})
