"""Follows a launch's programs through their machine code, to learn what each one executes and which bytes it touches.

All threads of one program run together, and beside them the first thread of many others. Those that branch the same
way count as copies of it, and the rest have another turn.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from benchmarks.estimate.integers import Value
from benchmarks.estimate.sass import Instruction
from benchmarks.estimate.threads import DATA, Threads

SECTOR, LINE = 32, 128  # bytes that L2 and L1 deal in
TENSOR_BITS = 40  # an address is its tensor's number, and then this many bits
_SAMPLED, _MOST_PATHS, _MOST_STEPS = 256, 8, 20_000_000
_GLOBAL = {"LDG": "r", "LDGSTS": "r", "STG": "w", "ATOMG": "rw", "REDG": "rw", "RED": "rw"}
_ON_CHIP = ("LDS", "STS", "LDSM", "STSM", "ATOMS", "LDL", "STL")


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
    if any(own.name.startswith(("TMA", "BLKCP", "SYNCS")) for own in launch.code):
        raise Untraceable("TMA and its barriers are not modelled")
    try:
        return _trace(launch, with_shared=False)
    except Untraceable:  # a few kernels pass addresses through shared memory, which is slow to follow
        return _trace(launch, with_shared=True)


def _trace(launch: Launch, with_shared: bool) -> list[Path]:
    programs = math.prod(launch.grid)
    # A stride of about the golden ratio spreads the sample over every axis, however the kernel divides its number.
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


class _Run:
    def __init__(self, launch: Launch, program: int, others: np.ndarray, with_shared: bool) -> None:
        self.launch, self.count, self.path = launch, 32 * launch.warps, Path()
        self.threads = Threads(launch.grid, self.count, program, others, launch.parameters, with_shared)
        self.alike = np.ones(others.size, bool)
        self.alive = np.ones(self.count, bool)
        self.rejoining: dict[int, Value] = {}  # threads that branched ahead of the rest
        self.known_steps: dict[Instruction, Step] = {}
        self.shortcuts: dict[Instruction, tuple[Step, dict[str, str]]] = {}  # for those that only handle data

    def to_the_end(self) -> None:
        code, steps, pc, returns = self.launch.code, self.path.steps, 0, []
        while len(steps) < _MOST_STEPS:
            if pc in self.rejoining:
                self.alive |= self.rejoining.pop(pc)
            instruction, pc = code[pc], pc + 1
            if shortcut := self.shortcuts.get(instruction):
                steps.append(shortcut[0])
                self.threads.update(shortcut[1])
                continue
            guard = np.True_ if instruction.guard is None else self.threads[instruction.guard]
            if instruction.name not in ("BRA", "EXIT", "CALL", "RET"):
                steps.append(self._execute(instruction, guard))
                continue
            taken = self._takes(instruction, guard, pc)
            steps.append(Step(instruction, taken))
            if taken and instruction.name == "EXIT":
                if not self.rejoining:
                    return
                pc, self.alive = min(self.rejoining), np.zeros_like(self.alive)
            elif taken:
                returns += [pc] * (instruction.name == "CALL")
                pc = returns.pop() if instruction.target is None or instruction.name == "RET" else instruction.target
        raise Untraceable(f"a program runs more than {_MOST_STEPS:,} instructions")

    def _takes(self, branch: Instruction, guard: Value, following: int) -> bool:
        backward = branch.name == "BRA" and branch.target is not None and branch.target < following
        conditions = [guard, *(self.threads[own] for own in branch.sources if "P" in own)]
        if "DIV" in branch.modifiers:  # to code for a warp whose threads have parted
            return False
        if unknown := [own for own in conditions if isinstance(own, str)]:
            if backward or unknown[0] != DATA:
                raise Untraceable(f"a {'loop' if backward else 'branch'} depends on {unknown[0]}")
            # Data decides. What ends in a call is a rare case, such as a division of denormals.
            return any(own.name == "CALL" for own in self.launch.code[following : branch.target or following][:8])
        wants = np.broadcast_to(functools.reduce(np.logical_and, conditions), self.count + self.alike.size)
        self.alike &= wants[self.count :] == wants[0]
        leaving = wants[: self.count] & self.alive
        if not leaving.any() or backward or (leaving == self.alive).all():
            return bool(leaving.any())
        self.alive = self.alive & ~leaving
        if branch.target is not None:
            self.rejoining[branch.target] = self.rejoining.get(branch.target, False) | leaving
        return False

    def _execute(self, instruction: Instruction, guard: Value) -> Step:
        if isinstance(guard, str):  # what data may switch off counts as done
            guard = np.True_
        elif instruction.guard and not guard.any():
            return Step(instruction, active=False)
        if instruction.name in _GLOBAL:
            return self._access(instruction, guard)
        if (step := self.known_steps.get(instruction)) is None:
            step = self.known_steps[instruction] = Step(instruction, True, self._on_chip_passes(instruction))
        if (unknown := self.threads.execute(instruction, guard)) is not None and instruction.guard is None:
            self.shortcuts[instruction] = (step, unknown)
        return step

    def _on_chip_passes(self, instruction: Instruction) -> int:
        """One for each 128 bytes, or more where threads want different words of one bank."""
        if instruction.name not in _ON_CHIP:
            return self.launch.warps * (instruction.name == "SHFL")
        passes = max(1, instruction.width // 4)
        address = self.threads.address(instruction.sources[0])
        if instruction.name in ("LDS", "STS") and not isinstance(address, str):
            words = np.unique(address[:32, None] // 4 + np.arange(passes))
            passes = max(passes // 2, int(np.bincount(words % 32).max()))
        return self.launch.warps * passes

    def _access(self, instruction: Instruction, guard: Value) -> Step:
        operands = instruction.sources[instruction.name == "LDGSTS" :]
        address, kinds = self.threads.address(operands[0]), _GLOBAL[instruction.name]
        if isinstance(address, str):
            raise Untraceable(f"an address depends on {address}")
        active = self.alive
        for mask in (guard, *(self.threads[own] for own in operands[1:] if "P" in own)):
            if not isinstance(mask, str):
                active = active & (mask[: self.count] if mask.ndim else mask)
        own = address[: self.count][active]
        if instruction.written:
            table = self.launch.tables.get(int((own if own.size else address)[0]) >> TENSOR_BITS)
            self.threads.write(instruction.written, _looked_up(instruction, table, address), guard)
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
        return DATA
    offsets = np.clip(address % 2**TENSOR_BITS - 2 ** (TENSOR_BITS - 1), 0, table.size - load.width)
    kinds = {"U8": "u1", "S8": "i1", "U16": "u2", "S16": "i2"}
    kind = next((kinds[own] for own in load.modifiers if own in kinds), "u4")
    return tuple(table[offsets[:, None] + np.arange(load.width)].view(kind).astype(np.int64).T)
