"""Follows a launch's programs through their machine code, to learn what each one executes and which bytes it touches.

Integers are computed, and data is not. All threads of one program run together, and beside them the first thread of
many others. Those that branch the same way count as copies of it, and the rest have another turn.
"""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from benchmarks.estimate.integers import OPERATIONS, WORD, Value
from benchmarks.estimate.sass import Instruction, consecutive

SECTOR, LINE = 32, 128  # bytes that L2 and L1 deal in
TENSOR_BITS = 40  # an address is its tensor's number, and then this many bits
_SAMPLED, _MOST_PATHS, _MOST_STEPS = 256, 8, 20_000_000
_GLOBAL = {"LDG": "r", "LDGSTS": "r", "STG": "w", "ATOMG": "rw", "REDG": "rw", "RED": "rw"}
_ON_CHIP = ("LDS", "STS", "LDSM", "STSM", "ATOMS", "LDL", "STL")
_FIXED: dict[str, Value] = {
    **dict.fromkeys(("RZ", "URZ", "SRZ", "SR_CgaCtaId", "SR_TID.Y", "SR_TID.Z"), np.int64(0)),
    **dict.fromkeys(("PT", "UPT"), np.True_),
}
_ALL_BUT_A_BIT = {hex(WORD ^ 1 << bit) for bit in range(32)}
_DATA = "data"  # a register that holds a string is unknown: it is data, or comes from the instruction that it names
_MAKES_DATA = re.compile(r"F(?!LO)|H|D|LD|ATOM|MUFU|I2F|SHFL|REDUX|VOTE")


class Untraceable(Exception):
    """The code does something that is not modelled, so there is no estimate."""


class Step(NamedTuple):
    instruction: Instruction
    active: bool = True  # False if every thread's guard is, or for a branch that is not taken
    passes: int = 0  # through L1 or shared memory, for all the program's warps
    sectors: int = 0  # to or from L2


@dataclass
class Path:
    share: float = 0  # of the launch's programs
    steps: list[Step] = field(default_factory=list)
    touched: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))  # sectors, by "r" and "w"


@dataclass(frozen=True)
class Launch:
    code: Sequence[Instruction]
    grid: tuple[int, ...]  # of three
    warps: int
    parameters: bytes
    tables: Mapping[int, np.ndarray]  # the bytes of the tensors whose values are known, by number


def trace(launch: Launch) -> list[Path]:
    try:
        return _trace(launch, with_shared=False)
    except Untraceable:  # a few kernels pass addresses through shared memory, which is slow to follow
        return _trace(launch, with_shared=True)


def _trace(launch: Launch, with_shared: bool) -> list[Path]:
    programs = math.prod(launch.grid)
    stride = next(own for own in range(int(0.618 * programs), 2 * programs) if math.gcd(own, programs) == 1)
    left = np.sort(np.arange(min(programs, _SAMPLED)) * stride % programs)
    paths: list[Path] = []
    while left.size and len(paths) < _MOST_PATHS:
        run = _Run(launch, left[left.size // 2], left, with_shared)
        with np.errstate(all="ignore"):
            run.to_the_end()
        run.path.share, left = int(run.alike.sum()), left[~run.alike]
        paths.append(run.path)
    followed = sum(path.share for path in paths)
    for path in paths:
        path.share /= followed
    return paths


class _Registers(dict[str, Value]):
    """Reads any operand."""

    def __missing__(self, operand: str) -> Value:
        if re.fullmatch(r"-?0x\w+", operand):
            self[operand] = np.int64(int(operand, 16) & WORD)
            return self[operand]
        if operand[0] in "-~!":
            if isinstance(value := self[operand[1:]], str):
                return value
            return ~value if operand[0] == "!" else (value ^ WORD) + (operand[0] == "-")
        name, _, part = operand.rpartition(".")
        if not name or isinstance(value := self[name], str):
            return _DATA
        if part in ("B1", "B2", "B3"):
            return value >> 8 * int(part[1])
        return value > 2**31 - 1 if part == "SIGN" else _DATA


class _Run:
    def __init__(self, launch: Launch, program: int, others: np.ndarray, with_shared: bool) -> None:
        self.launch, self.threads, self.path = launch, 32 * launch.warps, Path()
        self.alike = np.ones(others.size, bool)
        self.alive = np.ones(self.threads, bool)
        self.rejoining: dict[int, Value] = {}  # threads that branched ahead of the rest
        self.known_steps: dict[Instruction, Step] = {}
        self.shortcuts: dict[Instruction, tuple[Step, dict[str, str]]] = {}  # for those that only move or make data
        self.shared = np.full(2**16, -1) if with_shared else None  # words; -1 is data
        self.thread = thread = np.concatenate([np.arange(self.threads), 0 * others])
        place = np.unravel_index(np.concatenate([np.full(self.threads, program), others]), launch.grid, order="F")
        words = dict(enumerate(np.frombuffer(launch.parameters, np.uint32), 0x210 // 4))
        words |= dict(enumerate((self.threads, 1, 1, *launch.grid))) | {0x28 // 4: 2**20}  # and the stack
        self.registers = _Registers(_FIXED)
        self.registers |= {f"c[0x0][{4 * index:#x}]": np.int64(word) for index, word in words.items()}
        self.registers |= {"SR_TID.X": thread, "SR_LANEID": thread % 32}
        self.registers |= {f"SR_CTAID.{axis}": own for axis, own in zip("XYZ", place, strict=True)}

    def to_the_end(self) -> None:
        code, steps, place, returns = self.launch.code, self.path.steps, 0, []
        while len(steps) < _MOST_STEPS:
            if place in self.rejoining:
                self.alive |= self.rejoining.pop(place)
            instruction, place = code[place], place + 1
            if shortcut := self.shortcuts.get(instruction):
                steps.append(shortcut[0])
                self.registers.update(shortcut[1])
                continue
            guard = np.True_ if instruction.guard is None else self.registers[instruction.guard]
            if instruction.name not in ("BRA", "EXIT", "CALL", "RET"):
                steps.append(self._execute(instruction, guard))
                continue
            taken = self._takes(instruction, guard, place)
            steps.append(Step(instruction, taken))
            if taken and instruction.name == "EXIT":
                if not self.rejoining:
                    return
                place, self.alive = min(self.rejoining), np.zeros_like(self.alive)
            elif taken:
                returns += [place] * (instruction.name == "CALL")
                place = returns.pop() if instruction.target is None or instruction.name == "RET" else instruction.target
        raise Untraceable(f"a program runs more than {_MOST_STEPS:,} instructions")

    def _takes(self, branch: Instruction, guard: Value, following: int) -> bool:
        backward = branch.name == "BRA" and branch.target is not None and branch.target < following
        conditions = [guard, *(self.registers[own] for own in branch.sources if "P" in own)]
        if "DIV" in branch.modifiers:  # to code for a warp whose threads have parted
            return False
        if unknown := [own for own in conditions if isinstance(own, str)]:
            if backward or unknown[0] != _DATA:
                raise Untraceable(f"a {'loop' if backward else 'branch'} depends on {unknown[0]}")
            # Data decides. What ends in a call is a rare case, such as a division of denormals.
            return any(own.name == "CALL" for own in self.launch.code[following : branch.target or following][:8])
        wants = np.broadcast_to(functools.reduce(np.logical_and, conditions), self.threads + self.alike.size)
        self.alike &= wants[self.threads :] == wants[0]
        leaving = wants[: self.threads] & self.alive
        if not leaving.any() or backward or (leaving == self.alive).all():
            return bool(leaving.any())
        self.alive = self.alive & ~leaving
        if branch.target is not None:
            self.rejoining[branch.target] = self.rejoining.get(branch.target, False) | leaving
        return False

    def _execute(self, instruction: Instruction, guard: Value) -> Step:
        if guard.__class__ is str:  # what data may switch off counts as done
            guard = np.True_
        elif instruction.guard and not guard.any():
            return Step(instruction, active=False)
        if instruction.name in _GLOBAL:
            return self._access(instruction, guard)
        if (step := self.known_steps.get(instruction)) is None:
            step = self.known_steps[instruction] = Step(instruction, True, self._on_chip_passes(instruction))
        if instruction.name in ("STL", "LDL"):
            self._spill(instruction, guard)
        elif self.shared is not None and instruction.name in ("LDS", "STS", "LDSM", "STSM"):
            self._share(instruction, guard, self.shared)
        elif not isinstance(operation := _operation(instruction.name, instruction.modifiers), str):
            self._write(instruction.written, self._compute(instruction, operation), guard)
        else:
            results = {name: operation for name in instruction.written if name not in _FIXED}
            self.registers.update(results)
            if instruction.guard is None:
                self.shortcuts[instruction] = (step, results)
        return step

    def _compute(self, instruction: Instruction, operation: Value) -> Value:
        values = [self.registers[source] for source in instruction.sources]
        if values[0].__class__ is str and _packs_predicates(instruction):
            values[0] = np.int64(0)
        for value in values:
            if value.__class__ is str:
                return value
        return operation(instruction.modifiers, *values)

    def _write(self, names: Sequence[str], results: Value, guard: Value) -> None:
        registers = self.registers
        if isinstance(results, str):
            results = (results,) * len(names)
        for name, value in zip(names, results, strict=False):
            if name in _FIXED:
                continue
            if value.__class__ is not str:
                value = value if "P" in name else value & WORD
                if guard.ndim and not isinstance(before := registers[name], str):
                    value = np.where(guard, value, before)
            registers[name] = value

    def _spill(self, instruction: Instruction, guard: Value) -> None:
        offset = sum(scale for name, scale in _terms(instruction.sources[0]) if not name)
        slots = [f"stack {offset + 4 * word}" for word in range(max(1, instruction.width // 4))]
        if instruction.name == "LDL":
            self._write(instruction.written, [self.registers[slot] for slot in slots], guard)
        else:
            words = consecutive(instruction.sources[1], len(slots))
            self.registers.update(zip(slots, [self.registers[word] for word in words], strict=True))

    def _share(self, instruction: Instruction, guard: Value, shared: np.ndarray) -> None:
        address, count, thread = self._address(instruction.sources[0]), instruction.width // 4, self.thread
        if isinstance(address, str) or not count or "MT88" in instruction.modifiers:
            return self._write(instruction.written, _DATA, guard)
        if instruction.name.endswith("M"):  # eight threads name a matrix's rows, and four hold each row
            rows = thread // 32 * 32 + thread % 32 // 4
            places = np.stack([address[rows + 8 * word] // 4 + thread % 4 for word in range(count)]) % shared.size
        else:
            places = (address[thread] // 4 + np.arange(count)[:, None]) % shared.size
        active = np.broadcast_to(guard, thread.shape) & (np.arange(thread.size) < self.threads)
        if instruction.written:
            return self._write(
                instruction.written, [_DATA if -1 in own[active] else own for own in shared[places]], guard
            )
        for own, name in zip(places, consecutive(instruction.sources[1], count), strict=True):
            value = self.registers[name]
            shared[own[active]] = -1 if isinstance(value, str) else np.broadcast_to(value, thread.shape)[active]
        return None

    def _address(self, operand: str) -> Value:
        total = np.zeros(self.threads + self.alike.size, np.int64)
        for name, scale in _terms(operand):
            if isinstance(value := self.registers[name] if name else 1, str):
                return value
            total += value * scale
        return total

    def _on_chip_passes(self, instruction: Instruction) -> int:
        """One for each 128 bytes, or more where threads want different words of one bank."""
        if instruction.name not in _ON_CHIP:
            return self.launch.warps * (instruction.name == "SHFL")
        passes = max(1, instruction.width // 4)
        if instruction.name in ("LDS", "STS") and not isinstance(address := self._address(instruction.sources[0]), str):
            words = np.unique(address[:32, None] // 4 + np.arange(passes))
            passes = max(passes // 2, int(np.bincount(words % 32).max()))
        return self.launch.warps * passes

    def _access(self, instruction: Instruction, guard: Value) -> Step:
        operands = instruction.sources[instruction.name == "LDGSTS" :]
        address, kinds = self._address(operands[0]), _GLOBAL[instruction.name]
        if isinstance(address, str):
            raise Untraceable(f"an address depends on {address}")
        active = self.alive
        for mask in (guard, *(self.registers[own] for own in operands[1:] if "P" in own)):
            if not isinstance(mask, str):
                active = active & (mask[: self.threads] if mask.ndim else mask)
        own = address[: self.threads][active]
        if instruction.written:
            table = self.launch.tables.get(int((own if own.size else address)[0]) >> TENSOR_BITS)
            self._write(instruction.written, _looked_up(instruction, table, address), guard)
        sectors = set((own // SECTOR).tolist())
        lines = len(set((own // LINE * 32 + np.flatnonzero(active) // 32).tolist()))
        # L1 keeps what a program has read, unless the load passes it by.
        cached = kinds == "r" and not {"BYPASS", "STRONG"} & {*instruction.modifiers}
        moved = len(sectors - self.path.touched["r"]) if cached else len(sectors) * len(kinds)
        for kind in kinds:
            self.path.touched[kind] |= sectors
        return Step(instruction, bool(sectors), lines, moved)


def _looked_up(load: Instruction, table: np.ndarray | None, address: Value) -> Value:
    if table is None or load.name != "LDG":
        return _DATA
    places = np.clip(address % 2**TENSOR_BITS - 2 ** (TENSOR_BITS - 1), 0, table.size - load.width)
    kinds = {"U8": "u1", "S8": "i1", "U16": "u2", "S16": "i2"}
    kind = next((kinds[own] for own in load.modifiers if own in kinds), "u4")
    return tuple(table[places[:, None] + np.arange(load.width)].view(kind).astype(np.int64).T)


def _packs_predicates(instruction: Instruction) -> bool:
    """The compiler keeps spare predicates as bits of a register, which it never clears as a whole."""
    return instruction.name == "P2R" or (instruction.name == "LOP3" and instruction.sources[1] in _ALL_BUT_A_BIT)


@functools.cache
def _operation(name: str, modifiers: tuple[str, ...]) -> Value:
    """Its function, or what to call its results."""
    if name.startswith(("TMA", "BLKCP", "SYNCS")):
        raise Untraceable("TMA and its barriers are not modelled")
    unknown = _DATA if _MAKES_DATA.match(name) else f"the instruction {name}"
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
