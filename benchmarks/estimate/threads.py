"""The registers of many threads that run one instruction at a time. Integers are computed, and data is not.

A register that holds a string is unknown. The string says where it came from: data, or an instruction.
"""

import functools
import re
from collections.abc import Sequence

import numpy as np

from benchmarks.estimate.integers import OPERATIONS, WORD, Value
from benchmarks.estimate.sass import Instruction, consecutive

DATA = "data"
_MAKES_DATA = re.compile(r"F(?!LO)|H|D|LD|ATOM|MUFU|I2F|SHFL|REDUX|VOTE")
_FIXED: dict[str, Value] = {
    **dict.fromkeys(("RZ", "URZ", "SRZ", "SR_CgaCtaId", "SR_TID.Y", "SR_TID.Z"), np.int64(0)),
    **dict.fromkeys(("PT", "UPT"), np.True_),
}
_ALL_BUT_A_BIT = {hex(WORD ^ 1 << bit) for bit in range(32)}
_STACK, _PARAMETERS = 0x28, 0x210  # their offsets among the constants


class Threads(dict[str, Value]):
    """The `count` threads of one program, and after them the first thread of each of `others`. Any operand is a key."""

    def __init__(
        self, grid: tuple[int, ...], count: int, program: int, others: np.ndarray, parameters: bytes, with_shared: bool
    ) -> None:
        self.count, self.number = count, np.concatenate([np.arange(count), 0 * others])
        self.shared = np.full(2**16, -1) if with_shared else None  # words; -1 is data
        coordinates = np.unravel_index(np.concatenate([np.full(count, program), others]), grid, order="F")
        words = dict(enumerate((count, 1, 1, *grid))) | {_STACK // 4: 2**20}
        words |= enumerate(np.frombuffer(parameters, np.uint32).tolist(), _PARAMETERS // 4)
        self.update({f"c[0x0][{4 * index:#x}]": np.int64(word) for index, word in words.items()})
        self.update({f"SR_CTAID.{axis}": own for axis, own in zip("XYZ", coordinates, strict=True)})
        self.update(_FIXED | {"SR_TID.X": self.number, "SR_LANEID": self.number % 32})

    def __missing__(self, operand: str) -> Value:
        if re.fullmatch(r"-?0x\w+", operand):
            return self.setdefault(operand, np.int64(int(operand, 16) & WORD))
        if operand[0] in "-~!":
            if isinstance(value := self[operand[1:]], str):
                return value
            return ~value if operand[0] == "!" else (value ^ WORD) + (operand[0] == "-")
        name, _, part = operand.rpartition(".")
        if not name or isinstance(value := self[name], str):
            return DATA
        if part in ("B1", "B2", "B3"):
            return value >> 8 * int(part[1])
        return value >= 2**31 if part == "SIGN" else DATA

    def execute(self, instruction: Instruction, guard: Value) -> dict[str, str] | None:
        """Any but a branch or an access to global memory. If its results are never known, returns them."""
        if instruction.name in ("STL", "LDL"):
            self._spill(instruction, guard)
        elif self.shared is not None and instruction.name in ("LDS", "STS", "LDSM", "STSM"):
            self._share(instruction, guard, self.shared)
        elif isinstance(operation := _operation(instruction.name, instruction.modifiers), str):
            self.update(results := {name: operation for name in instruction.written if name not in _FIXED})
            return results
        else:
            values = [self[source] for source in instruction.sources]
            if isinstance(values[0], str) and _packs_predicates(instruction):
                values[0] = np.int64(0)
            unknown = [value for value in values if isinstance(value, str)]
            self.write(instruction.written, unknown[0] if unknown else operation(instruction.modifiers, *values), guard)
        return None

    def write(self, names: Sequence[str], results: Value, guard: Value) -> None:
        for name, value in zip(names, [results] * len(names) if isinstance(results, str) else results, strict=False):
            if name in _FIXED:
                continue
            if not isinstance(value, str):
                value = value if "P" in name else value & WORD
                if guard.ndim and not isinstance(before := self[name], str):
                    value = np.where(guard, value, before)
            self[name] = value

    def address(self, operand: str) -> Value:
        total = np.zeros_like(self.number)
        for name, scale in _terms(operand):
            if isinstance(value := self[name] if name else 1, str):
                return value
            total += value * scale
        return total

    def _spill(self, instruction: Instruction, guard: Value) -> None:
        offset = sum(scale for name, scale in _terms(instruction.sources[0]) if not name)
        slots = [f"stack {offset + 4 * word}" for word in range(max(1, instruction.width // 4))]
        if instruction.written:
            self.write(instruction.written, [self[slot] for slot in slots], guard)
        else:
            words = consecutive(instruction.sources[1], len(slots))
            self.update(zip(slots, [self[word] for word in words], strict=True))

    def _share(self, instruction: Instruction, guard: Value, shared: np.ndarray) -> None:
        address, words, thread = self.address(instruction.sources[0]), instruction.width // 4, self.number
        if isinstance(address, str) or not words or "MT88" in instruction.modifiers:
            self.write(instruction.written, DATA, guard)
            return
        if instruction.name.endswith("M"):  # eight threads name a matrix's rows, and four hold each row
            rows = thread // 32 * 32 + thread % 32 // 4
            cells = np.stack([address[rows + 8 * word] // 4 + thread % 4 for word in range(words)]) % shared.size
        else:
            cells = (address[thread] // 4 + np.arange(words)[:, None]) % shared.size
        active = guard & (np.arange(thread.size) < self.count)
        if instruction.written:
            self.write(instruction.written, [DATA if -1 in own[active] else own for own in shared[cells]], guard)
            return
        for own, name in zip(cells, consecutive(instruction.sources[1], words), strict=True):
            value = self[name]
            shared[own[active]] = -1 if isinstance(value, str) else np.broadcast_to(value, thread.shape)[active]


def _packs_predicates(instruction: Instruction) -> bool:
    """The compiler keeps spare predicates as bits of a register, which it never clears as a whole."""
    return instruction.name == "P2R" or (instruction.name == "LOP3" and instruction.sources[1] in _ALL_BUT_A_BIT)


@functools.cache
def _operation(name: str, modifiers: tuple[str, ...]) -> Value:
    """Its function, or what to call its results."""
    unknown = DATA if _MAKES_DATA.match(name) else f"the instruction {name}"
    return OPERATIONS.get(name) or OPERATIONS.get(".".join((name, *modifiers[:1]))) or unknown


@functools.cache
def _terms(operand: str) -> list[tuple[str, int]]:
    """`desc[UR4][R6.64+0x10]` as R6 * 1 + R7 * 2**32 + 16."""
    terms = []
    for term in operand.rpartition("[")[2].rstrip("]").split("+"):
        name, _, kind = term.partition(".")
        if "0x" in name:
            terms.append(("", int(name, 16)))
        elif kind == "64" or (name.startswith("UR") and operand.startswith("desc")):
            terms += zip(consecutive(name, 2), (1, 2**32), strict=True)
        else:
            terms.append((name, int(kind[1:]) if kind.startswith("X") else 1))
    return terms
