"""Estimates every launch of a call on meta tensors, and torch's operators between them."""

import contextlib
import dataclasses
import functools
import math
import struct
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import triton
from torch import Tensor
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import PTXASError

from benchmarks.compiled.offline import Compiled
from benchmarks.estimate import h100, sass, tracing
from benchmarks.estimate.h100 import Estimate
from benchmarks.traffic.meter import Meter

Estimates = dict[str, Estimate]  # of one launch, under each of the latencies
_FORMATS = {"i1": "b", "u1": "B", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f", "fp64": "d"}
_REFUSED = (CompileTimeAssertionFailure, PTXASError, triton.OutOfResources)  # as by Triton's autotuner
_run = triton.runtime.JITFunction.run
# Integer tensors that came from the host, such as tables of chunks, are the only ones whose values are known.
_uploaded: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()


class _Pointer(NamedTuple):
    size: int  # bytes
    offset: int
    values: bytes | None


def estimate(call: Callable[[], object], latency: str, configurations: int = 0) -> list[Estimate]:
    """Triton's driver must be an `OfflineDriver` for sm_90.

    Each launch of an autotuned kernel takes the best of its last `configurations`, or with 0 of all.
    """
    meter = _Meter()
    found: list[Estimate] = []

    def add(*launched: Estimate) -> None:
        found.extend((*(h100.by_bytes(f"torch {own.name}", own.moved) for own in meter.take()), *launched))

    def launch(kernel: Any, *arguments: Any, **options: Any) -> None:
        add(_launch(kernel, arguments, options)[latency])

    def autotune(tuner: Any, *arguments: Any, **options: Any) -> None:
        add()
        if "make_tensor_descriptor" in getattr(tuner.fn, "src", ""):  # TMA is not modelled, so it gets its floor
            tensors = [own for own in (*arguments, *options.values()) if isinstance(own, Tensor)]
            add(h100.by_bytes(f"{tuner.fn.__name__}, by its bytes alone", sum(own.nbytes for own in tensors)))
            return
        before, times = len(found), {}
        tuner.nargs = dict(zip(tuner.arg_names, arguments, strict=False))
        for config in tuner.prune_configs(options)[-configurations:]:
            with contextlib.suppress(*_REFUSED):
                tuner.fn.run(*arguments, **options, **config.all_kwargs())
                times[config] = found[-1].milliseconds
            del found[before:]
        tuner.best_config = best = min(times, key=times.__getitem__)
        if best.pre_hook is not None:
            best.pre_hook(tuner.nargs | options | best.all_kwargs())
        tuner.fn.run(*arguments, **options, **best.all_kwargs())

    with (
        patch.object(triton.runtime.JITFunction, "run", launch),
        patch.object(triton.runtime.Autotuner, "run", autotune),
        meter,
    ):
        call()
        add()
    return found


class _Meter(Meter):
    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        before = len(self.launches)
        result = super().__torch_dispatch__(operator, types, arguments, options)
        source = arguments[0] if arguments else None
        if isinstance(result, Tensor) and (not result.is_meta or (isinstance(source, Tensor) and not source.is_meta)):
            del self.launches[before:]  # the host's work, and tables, which all layers share
            if result.is_meta and operator is torch.ops.aten._to_copy.default and not result.is_floating_point():
                _uploaded[result.untyped_storage()] = arguments[0].to(result.dtype).numpy().tobytes()
        return result


def _launch(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Estimates:
    kernel = _run(function, *arguments, **options | {"warmup": True})
    if kernel.metadata.shared > h100.MOST_SHARED:
        raise triton.OutOfResources(kernel.metadata.shared, h100.MOST_SHARED, "shared memory")
    named = {own.name: own.default for own in function.params} | dict(zip(function.arg_names, arguments, strict=False))
    named |= options
    grid = options["grid"](named) if callable(options["grid"]) else options["grid"]
    passed = tuple(own for name, kind in kernel.src.signature.items() for own in _passed(kind, named[name]))
    try:
        return _estimated(kernel, (*map(int, grid), 1, 1)[:3], passed)
    except tracing.Untraceable as error:
        raise tracing.Untraceable(f"no estimate for {kernel.name}: {error}") from None


def _passed(kind: Any, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(kind, tuple):
        for pair in zip(kind, value, strict=True):
            yield from _passed(*pair)
    elif kind.startswith("*"):
        elements = math.prod(count for count, stride in zip(value.shape, value.stride(), strict=True) if stride)
        offset = value.storage_offset() * value.itemsize
        yield "Q", _Pointer(elements * value.itemsize, offset, _uploaded.get(value.untyped_storage()))
    elif kind in _FORMATS:
        yield _FORMATS[kind], value
    elif kind != "constexpr":
        raise tracing.Untraceable(f"arguments of type {kind} are not modelled")


@functools.cache
def _estimated(kernel: Any, grid: tuple[int, ...], passed: tuple[tuple[str, Any], ...]) -> Estimates:
    programs, warps = math.prod(grid), kernel.metadata.num_warps
    if not programs:
        return dict.fromkeys(h100.LATENCIES, Estimate(kernel.name, 0, {}))
    values = [value for _, value in passed]
    pointers = {number: value for number, value in enumerate(values) if isinstance(value, _Pointer)}
    for number, pointer in pointers.items():  # in the middle of its range, since masked addresses may lie before it
        values[number] = (2 * number + 1 << tracing.TENSOR_BITS - 1) + pointer.offset
    parameters = struct.pack("".join(kind for kind, _ in passed) + "0Q", *values)
    tables = {number: np.frombuffer(own.values, np.uint8) for number, own in pointers.items() if own.values}
    code, registers, spilled = _read(kernel)
    paths = tracing.trace(tracing.Launch(code, grid, warps, parameters, tables))

    # L2 is taken to catch all that programs share, so no tensor is read or written more than once over.
    asked: Counter[tuple[str, int]] = Counter()
    for path in paths:
        for kind, sectors in path.touched.items():
            numbers = np.fromiter(sectors, np.int64, len(sectors)) * tracing.SECTOR >> tracing.TENSOR_BITS
            for number, count in zip(*np.unique(numbers, return_counts=True), strict=True):
                asked[kind, number] += round(count * tracing.SECTOR * path.share * programs)
    if strays := {number for _, number in asked} - set(pointers):
        raise tracing.Untraceable(f"it reaches outside its tensors, to number {min(strays)}")
    moved = sum(min(size, pointers[number].size) for (_, number), size in asked.items())
    resident = h100.resident_programs(warps, registers, kernel.metadata.shared)
    facts = {"registers": registers, "spilled": spilled, "shared": kernel.metadata.shared}
    estimates = {}
    for name, latency in h100.LATENCIES.items():
        own = h100.by_code(kernel.name, paths, programs, warps, resident, moved, latency)
        estimates[name] = dataclasses.replace(own, facts={**own.facts, **facts})
    return estimates


@functools.cache
def _read(kernel: Any) -> tuple[list[sass.Instruction], int, int]:
    compiled = Compiled(kernel, {})
    report = compiled.report()
    return sass.parse(compiled.listing()), report["registers"], report["spilled"]
