"""Reads a kernel from MLIR's generic form, and measures its tiles."""

import functools
import math
import re
from dataclasses import dataclass, field

_OPERATION = re.compile(r'(?:(%\w+)(?::(\d+))? = )?"([\w.]+)"\(([^)]*)\)(.*)')
_BYTES = {"i1": 1, "i32": 4, "i64": 8, "index": 8, "f16": 2, "bf16": 2, "f32": 4}
_VIEWS = {"bufferization.to_memref", "bufferization.to_tensor", "memref.subview", "tensor.extract_slice", "tt.trans"}


@dataclass
class Block:
    arguments: dict = field(default_factory=dict)  # the type of each
    operations: list = field(default_factory=list)


@dataclass
class Operation:
    name: str
    results: list
    operands: list
    text: str  # properties, attributes and signature
    blocks: list = field(default_factory=list)

    @functools.cached_property
    def types(self):
        """Of the results."""
        return re.findall(r"(?:tensor|memref)<[^,>]+|\w+", self.text.rsplit(" -> ", 1)[1])[: len(self.results)]

    @functools.cached_property
    def arrays(self):
        found = re.findall(r"(\w+) = array<i\d+([^>]*)>", self.text)
        return {key: [int(n) for n in re.findall(r"-?\d+", numbers)] for key, numbers in found}

    def walk(self):
        yield self
        for block in self.blocks:
            for operation in block.operations:
                yield from operation.walk()


def parse(text):
    """The function that is a module's kernel."""
    module = Operation("file", [], [], "", [Block()])
    stack = [module]
    for line in map(str.strip, text.splitlines()):
        if match := _OPERATION.fullmatch(line):
            name, count, kind, operands, rest = match.groups()
            results = [] if name is None else [name] if count is None else [f"{name}#{i}" for i in range(int(count))]
            operation = Operation(kind, results, re.findall(r"%[\w#]+", operands), rest)
            stack[-1].blocks[-1].operations.append(operation)
            if rest.endswith("({"):
                operation.blocks.append(Block())
                stack.append(operation)
        elif line.startswith("^bb0"):
            stack[-1].blocks[-1].arguments = dict(re.findall(r"(%\w+): ([\w<?!.]+)", line))
        elif line == "}, {":
            stack[-1].blocks.append(Block())
        elif line.startswith("})"):
            stack.pop().text += line
        else:
            assert not line or line.startswith("#map"), line
    (kernel,) = (op for op in module.walk() if op.name.endswith(".func") and op.blocks[0].operations)
    return kernel


@functools.cache
def shape_and_element(kind):
    """Of a type such as `tensor<16x?xf32` or `i32`."""
    sizes, element = re.match(r"(?:\w+<)?((?:[\d?]+x)*)(\w+)", kind).groups()
    return tuple(None if size == "?" else int(size) for size in sizes.split("x")[:-1]), element


def _row_bytes(kind):
    shape, element = shape_and_element(kind)
    return math.prod(shape[-1:]) * _BYTES[element]


def matrices(operation):
    """The shape, and the bytes in a row, of each floating tile of two dimensions that an operation takes or makes."""
    return [(shape_and_element(k)[0], _row_bytes(k)) for k in re.findall(r"tensor<\d+x\d+xb?f\d+", operation.text)]


def _tile_bytes(kind):
    if "<" not in kind:
        return 0
    return math.prod(shape_and_element(kind)[0][:-1]) * -(-_row_bytes(kind) // 32) * 32


def _lifetimes(kernel):
    """Each value's type, position of definition and position of last use; and each product's left operand and position.

    A view is a use of its source, and a value that is used inside a later loop lives to that loop's end.
    """
    types, born, dies, source, visited = {}, {}, {}, {}, []

    def use(name):
        name = source.get(name, name)
        dies[name] = len(visited)
        return name

    def define(name, kind):
        source.pop(name, None)
        source[name] = name = f"{name}@{len(visited)}"  # sibling regions may repeat a name
        types[name], born[name], dies[name] = kind, len(visited), len(visited)

    def visit(block):
        used = set()
        for name, kind in block.arguments.items():
            define(name, kind)
        for operation in block.operations:
            visited.append(operation)
            start = len(visited)
            used |= set(map(use, operation.operands))
            if operation.name.startswith("scf."):
                for inner in operation.blocks:
                    outer = {name for name in visit(inner) if born[name] < start}
                    dies.update(dict.fromkeys(outer, len(visited)))
                    used |= outer
            if operation.name in _VIEWS:
                source[operation.results[0]] = use(operation.operands[0])
                continue
            for name, kind in zip(operation.results, operation.types, strict=True):
                is_tile = kind.startswith("tensor") and operation.name != "tensor.empty"
                define(name, kind if is_tile or operation.name == "memref.alloc" else "scalar")
            if operation.name == "tt.dot":
                left.append((source[operation.operands[0]], len(visited)))
        return used

    left = []
    visit(Block(dict.fromkeys(kernel.blocks[0].arguments, "scalar"), kernel.blocks[0].operations))
    return types, born, dies, left


def live_bytes(kernel):
    """The most bytes of tiles that are live at once in a Linalg kernel.

    Nothing is fused or done in position; masks, broadcasts, constants and the operands of products all count;
    and each row is padded to 32 bytes.
    """
    types, born, dies, _ = _lifetimes(kernel)
    sizes = {name: size for name, kind in types.items() if (size := _tile_bytes(kind))}
    return max(sum(size for name, size in sizes.items() if born[name] <= at <= dies[name]) for at in born.values())


def reused_left_operands(kernel):
    """How many products of a Triton IR kernel have a left operand that is read again afterwards."""
    _, _, dies, left = _lifetimes(kernel)
    return sum(dies[name] > position for name, position in left)
