"""Executes a lowered kernel with numpy, and refuses any access outside a tensor.

Triton's interpreter runs the source. This runs what triton-ascend's pointer and mask analyses made of it.
"""

import json
import math
import re
import struct
from typing import NamedTuple

import numpy as np
import torch
from mlir_text import shape_and_element

_DYNAMIC = -(2**63)
_TYPES = {"i1": bool, "i32": np.int32, "i64": np.int64, "index": np.int64, "f16": np.float16}
_TYPES |= {"bf16": np.float32, "f32": np.float32}
_COMPARISONS = {
    "cmpi": {0: np.equal, 1: np.not_equal, 2: np.less, 3: np.less_equal, 4: np.greater, 5: np.greater_equal},
    "cmpf": {1: np.equal, 2: np.greater, 3: np.greater_equal, 4: np.less, 5: np.less_equal},
}
_ELEMENTWISE = {
    **dict.fromkeys(["extf", "extsi", "extui", "index_cast", "sitofp", "truncf", "trunci"], np.asarray),
    "addf": np.add,
    "subf": np.subtract,
    "mulf": np.multiply,
    "divf": np.divide,
    "select": np.where,
    "addi": np.add,
    "subi": np.subtract,
    "muli": np.multiply,
    "remsi": np.fmod,
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "maxsi": np.maximum,
    "minsi": np.minimum,
    "maxnumf": np.fmax,
    "minnumf": np.fmin,
    "absf": np.abs,
    "exp": np.exp,
    "exp2": np.exp2,
    "cos": np.cos,
    "sin": np.sin,
    "floor": np.floor,
    "log": np.log,
    "sqrt": np.sqrt,
    "divsi": lambda a, b: (a - np.fmod(a, b)) // b,
}


class Memory(NamedTuple):
    """A strided view of a flat array."""

    flat: np.ndarray  # bfloat16 is held as int16
    offset: int = 0
    sizes: tuple = ()
    strides: tuple = ()

    def view(self):
        assert min(self.sizes, default=0) >= 0, f"a copy of negative size {self.sizes}"
        if 0 in self.sizes:
            return np.empty(self.sizes, self.flat.dtype)
        last = self.offset + sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))
        assert 0 <= self.offset <= last < len(self.flat), f"elements {self.offset} to {last} of {len(self.flat)}"
        item = self.flat.itemsize
        return np.ndarray(self.sizes, self.flat.dtype, self.flat, self.offset * item, [s * item for s in self.strides])

    def read(self):
        view = self.view()
        return (view.astype(np.int32) << 16).view(np.float32) if view.dtype == np.int16 else view.copy()

    def write(self, values):
        self.view()[...] = values.view(np.int32) >> 16 if self.flat.dtype == np.int16 else values


def _holding(values):
    return Memory(values.flatten(), 0, values.shape, [math.prod(values.shape[i + 1 :]) for i in range(values.ndim)])


def _cast(values, kind):
    element = shape_and_element(kind)[1]
    values = np.asarray(values).astype(_TYPES[element], copy=False)
    return torch.tensor(values).bfloat16().float().numpy() if element == "bf16" else values


def _window(operation, dynamic):
    dynamic = iter(dynamic)
    keys = ("static_offsets", "static_sizes", "static_strides")
    return [[int(next(dynamic)) if n == _DYNAMIC else n for n in operation.arrays[key]] for key in keys]


def _constant(text):
    if shape := re.search(r"dense<(\[[\d, ]+\])>", text):
        return json.loads(shape[1])
    value = re.search(r"value = (?:dense<)?([^ }>]+)", text)[1]
    if value.startswith("0x"):
        return struct.unpack(">f", bytes.fromhex(value[2:]))[0]
    return value == "true" if value in ("true", "false") else float(value) if "." in value else int(value)


def _run(block, arguments, values):
    """Returns what the block yields."""
    values.update(zip(block.arguments, arguments, strict=True))
    for operation in block.operations[:-1]:
        results = _step(operation, [values[name] for name in operation.operands], values)
        if operation.name.startswith("scf."):
            values.update(zip(operation.results, results, strict=True))
        elif operation.results:
            values[operation.results[0]] = results if isinstance(results, Memory) else _cast(results, *operation.types)
    return [values[name] for last in block.operations[-1:] for name in last.operands]


def _step(operation, operands, values):
    first, name = operands[0] if operands else None, operation.name.split(".")[1]
    if name in _ELEMENTWISE:
        return _ELEMENTWISE[name](*operands)
    if name in _COMPARISONS:
        return _COMPARISONS[name][int(re.search(r"predicate = (\d+)", operation.text)[1])](*operands)
    shape = shape_and_element(operation.types[0])[0] if operation.results else None
    inner = [op.name for op in operation.blocks[0].operations] if operation.blocks else None
    match operation.name:
        case "arith.constant":
            return np.full(shape, _constant(operation.text))
        case "scf.for":
            carried = operands[3:]
            for index in np.arange(*operands[:3], dtype=first.dtype):
                carried = _run(operation.blocks[0], [index, *carried], values)
            return carried
        case "scf.if":
            return _run(operation.blocks[0 if first else 1], [], values)
        case "gpu.barrier" | "annotation.mark":
            return None
        case "tensor.empty" | "bufferization.alloc_tensor":
            return np.full(shape, np.nan)  # so that a use of it shows
        case "memref.alloc":
            return _holding(_cast(np.full(shape, np.nan), *operation.types))
        case "memref.reinterpret_cast":
            (offset,), sizes, strides = _window(operation, operands[1:])
            return Memory(first.flat, offset, sizes, strides)
        case "memref.subview":
            offsets, sizes, steps = _window(operation, operands[1:])
            offset = first.offset + int(np.dot(offsets, first.strides))
            return Memory(first.flat, offset, sizes, np.multiply(steps, first.strides).tolist())
        case "tensor.extract_slice":
            offsets, sizes, steps = _window(operation, operands[1:])
            assert min(sizes) >= 0, f"a slice of negative size {sizes}"
            return first[tuple(slice(a, a + n * step, step) for a, n, step in zip(offsets, sizes, steps, strict=True))]
        case "tensor.insert_slice":
            result, (offsets, sizes, steps) = operands[1].copy(), _window(operation, operands[2:])
            result[tuple(slice(a, a + n * step, step) for a, n, step in zip(offsets, sizes, steps, strict=True))] = (
                first
            )
            return result
        case "memref.copy":
            return operands[1].write(first.read())
        case "bufferization.materialize_in_destination":
            return operands[1].write(first)
        case "bufferization.to_tensor":
            return first.read()
        case "bufferization.to_memref":
            return _holding(first)
        case "memref.load":
            return first.read()[tuple(operands[1:])]
        case "tensor.extract":
            return first[tuple(operands[1:])]
        case "tensor.insert":
            result = operands[1].copy()
            result[tuple(operands[2:])] = first
            return result
        case "tensor.expand_shape" | "tensor.collapse_shape" | "tensor.reshape":
            return first.reshape(shape)
        case "linalg.fill":
            return operands[1].write(first) if shape is None else np.full(shape, first)
        case "linalg.broadcast":
            return np.broadcast_to(np.expand_dims(first, operation.arrays["dimensions"]), shape)
        case "linalg.transpose":
            return first.transpose(operation.arrays["permutation"])
        case "linalg.matmul":
            return operands[2] + first.astype(np.float32) @ operands[1].astype(np.float32)
        case "linalg.reduce" if inner == ["arith.addf", "linalg.yield"]:
            return operands[1] + first.sum(tuple(operation.arrays["dimensions"]))
        case "linalg.generic" if inner == ["linalg.index", "arith.index_cast", "linalg.yield"]:
            return np.arange(*shape)
        case "linalg.generic" if 'GenericAtomicRMW = "fadd"' in operation.text:
            return operands[2].write(first.read() + operands[1].read())
        case "func.call" if "@triton_cumsum" in operation.text and not operands[2]:
            return np.cumsum(first, int(operands[1]))
    raise NotImplementedError(f"{operation.name} {operation.text}")


def _pointer(tensor):
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    flat = tensor.detach().as_strided((span if tensor.numel() else 0,), (1,))
    return Memory((flat.view(torch.int16) if flat.dtype == torch.bfloat16 else flat).numpy())


def launch(kernel, programs, arguments):
    """`arguments` are those that were not compiled in. The lowering puts two before them, and the grid after."""
    (body,) = kernel.blocks
    with np.errstate(all="ignore"):
        for program in range(programs):
            given = zip([*arguments, programs, 1, 1, program, 0, 0], list(body.arguments.values())[2:], strict=True)
            _run(body, [None, None, *(_pointer(v) if torch.is_tensor(v) else _cast(v, t) for v, t in given)], {})
