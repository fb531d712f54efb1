"""Lets kernels that were written only for GPUs run on CPU tensors in Triton's interpreter."""

import contextlib
import functools
import math
from collections.abc import Collection, Iterable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

# What a peer is told about its device. Few multiprocessors for a short sequence mimic many for a long one.
PROPERTIES = SimpleNamespace(multi_processor_count=2)


def active() -> bool:
    return bool(triton.knobs.runtime.interpret)


def adapt(modules: Collection[ModuleType]) -> None:
    repair()
    stand_in_for_cuda(modules)
    for kernel in autotuned(modules):
        # The largest tiles: they write the fewest partial sums, and the interpreter pays by the program.
        kernel.configs = [max(kernel.configs, key=lambda config: math.prod(config.kwargs.values()))]


def stand_in_for_cuda(modules: Iterable[ModuleType]) -> None:
    """Gives these modules, and no others, a `torch.cuda` that needs no GPU."""
    cuda = _Except(
        torch.cuda, device=lambda index: contextlib.nullcontext(), get_device_properties=lambda device: PROPERTIES
    )
    for module in modules:
        if vars(module).get("torch") is torch:
            vars(module)["torch"] = _Except(torch, cuda=cuda)


def let_counters_be_cast(modules: Iterable[ModuleType]) -> None:
    """A compiled loop counts in a tensor, which has `to`. An interpreted one counts in an int."""
    for module in modules:
        vars(module)["range"] = lambda *bounds: [_Counter(count) for count in range(*bounds)]


class _Counter(int):
    def to(self, dtype: Any) -> int:
        return int(self)


def autotuned(modules: Iterable[ModuleType]) -> Iterator[Any]:
    for module in modules:
        for kernel in vars(module).values():
            while isinstance(kernel, triton.runtime.KernelInterface):
                if isinstance(kernel, triton.runtime.Autotuner):
                    yield kernel
                kernel = kernel.fn


class _Except:
    """A module, but for a few names."""

    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@functools.cache
def repair() -> None:
    """The interpreter computes on bfloat16's bit patterns and truncates to it; in 3.6, a loop bound can raise."""
    builder = interpreter.InterpreterBuilder
    cast, convert, binary, dot = builder.cast_impl, builder.create_fp_to_fp, builder.binary_op, builder.create_dot
    unary, patch_tensor = builder.unary_op, interpreter._patch_lang_tensor

    def cast_impl(self: Any, source: Any, to: Any) -> Any:
        return _narrow(_widen(source)) if to.scalar == tl.bfloat16 else cast(self, _widen(source), to)

    def create_fp_to_fp(self: Any, source: Any, to: Any, rounding: Any) -> Any:
        if tl.bfloat16 in (source.dtype.scalar, to.scalar):
            return cast_impl(self, source, to)
        return convert(self, source, to, rounding)

    def binary_op(self: Any, left: Any, right: Any, operation: Any) -> Any:
        if left.dtype.scalar != tl.bfloat16:
            return binary(self, left, right, operation)
        result = binary(self, _widen(left), _widen(right), operation)
        return result if result.data.dtype == np.bool_ else _narrow(result)

    def unary_op(self: Any, operand: Any, operation: Any) -> Any:
        result = unary(self, _widen(operand), operation)
        return _narrow(result) if operand.dtype.scalar == tl.bfloat16 else result

    def create_dot(self: Any, left: Any, right: Any, *rest: Any) -> Any:
        return dot(self, _widen(left), _widen(right), *rest)

    def patch_lang_tensor(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    builder.cast_impl, builder.create_fp_to_fp = cast_impl, create_fp_to_fp
    builder.unary_op, builder.binary_op, builder.create_dot = unary_op, binary_op, create_dot
    builder.get_bf16 = lambda self, value: _narrow(self.get_fp32(value))  # which 3.6 lacks
    interpreter._patch_lang_tensor = patch_lang_tensor


def _widen(handle: Any) -> Any:
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(handle: Any) -> Any:
    rounded = torch.from_numpy(np.array(handle.data, dtype=np.float32)).bfloat16()
    return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
