"""How long an H100 SXM would take over traced programs. No constant here was fitted to a kernel's time."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.estimate.sass import Instruction
from benchmarks.estimate.tracing import SECTOR, Path

MULTIPROCESSORS, CYCLES_A_MS = 132, 1.98e6
MEMORY_BYTES_A_MS, L2_BYTES_A_MS = 3.0e9, 5.5e9  # what a copy reaches, of the memory's 3.35e9
LATENCIES = {"low": 300, "high": 900}  # cycles of a load that misses L1: about an L2 hit, and a busy memory
LAUNCH_MS = 0.002  # between two kernels of a stream
MOST_SHARED = 227 * 1024  # bytes of a program

_PROGRAM_START, _BARRIER, _BRANCH, _ON_CHIP, _PRODUCT = 300, 20, 10, 30, 60  # latencies in cycles
_LINK_BYTES = 64  # a cycle, between a multiprocessor and L2
# The cycles for which one warp's instruction holds a unit of its scheduler. Float32 arithmetic takes one.
_UNITS = {
    **dict.fromkeys(("IADD3", "LEA", "LOP3", "PLOP3", "SHF", "SGXT", "PRMT", "SEL", "ISETP", "IABS"), ("logic", 2)),
    **dict.fromkeys(("VIMNMX", "VIADDMNMX", "FSEL", "FSETP", "FMNMX", "F2FP", "I2FP", "MOV"), ("logic", 2)),
    **dict.fromkeys(("IMAD", "VIADD"), ("multiplier", 2)),
    **dict.fromkeys(("MUFU", "I2F", "F2I", "F2F", "FRND"), ("special", 8)),
}
_SCHEDULER = ("issue", "logic", "multiplier", "special")


@dataclass(frozen=True)
class Estimate:
    """Of one launch, or of one operator of torch's."""

    name: str
    milliseconds: float
    busy: Mapping[str, float]  # the time for which each resource works
    waits: Mapping[str, float] = field(default_factory=dict)  # shares of a program's time, if it runs alone
    facts: Mapping[str, float] = field(default_factory=dict)


def by_bytes(name: str, moved: int) -> Estimate:
    busy = moved / MEMORY_BYTES_A_MS
    return Estimate(name, LAUNCH_MS + busy, {"memory": busy}, facts={"bytes": moved})


def resident_programs(warps: int, registers: int, shared: int) -> int:
    """How many fit on a multiprocessor."""
    by_registers = 4 * (16384 // (256 * math.ceil(registers / 8))) // warps
    return min(32, 64 // warps, by_registers, (MOST_SHARED + 1024) // (shared + 1024))


def by_code(
    name: str, paths: Sequence[Path], programs: int, warps: int, resident: int, moved: float, latency: int
) -> Estimate:
    """`moved` is the bytes to and from memory."""
    alone, longest = 0.0, 0.0
    busy: dict[str, float] = defaultdict(float)
    waits: dict[str, float] = defaultdict(float)
    for path in paths:
        clock = _Clock(warps, latency)
        clock.run(path)
        alone, longest = alone + path.share * clock.now, max(longest, clock.now)
        for total, own in ((busy, clock.busy), (waits, clock.waits)):
            for key, cycles in own.items():
                total[key] += path.share * cycles
    for unit in (*_SCHEDULER, "tensor"):  # a program of one warp takes one of four schedulers
        busy[unit] *= min(1, warps / 4)

    queues = [max(busy[unit] for unit in _SCHEDULER), busy["tensor"], busy["L1"], busy["L2"]]
    waves, rest = divmod(each := math.ceil(programs / MULTIPROCESSORS), resident)
    cycles = max(longest, waves * _together(resident, alone, queues) + _together(rest, alone, queues))
    times = {unit: each * own / CYCLES_A_MS for unit, own in busy.items()}
    times["L2"] = max(times["L2"], programs * busy["L2"] * _LINK_BYTES / L2_BYTES_A_MS)
    times["memory"] = moved / MEMORY_BYTES_A_MS
    facts = {"bytes": moved, "programs": programs, "warps": warps, "resident": resident}
    facts["instructions"] = sum(path.share * len(path.steps) for path in paths)
    shares = {key: own / alone for key, own in waits.items()}
    return Estimate(name, LAUNCH_MS + max(cycles / CYCLES_A_MS, *times.values()), times, shares, facts)


def _together(programs: int, alone: float, demands: Sequence[float]) -> float:
    """The cycles that programs take side by side, by mean value analysis: each queues behind those it finds."""
    cycles, found = 0.0, [0.0] * len(demands)
    for count in range(1, programs + 1):
        cycles = alone + sum(demand * ahead for demand, ahead in zip(demands, found, strict=True))
        cycles = max(cycles, count * max(demands))
        found = [count / cycles * demand * (1 + ahead) for demand, ahead in zip(demands, found, strict=True)]
    return cycles


class _Clock:
    """One program alone on a multiprocessor, with its warps in step."""

    def __init__(self, warps: int, latency: int) -> None:
        self.turns, self.latency = math.ceil(warps / 4), latency  # the warps of one scheduler take turns
        self.now = float(_PROGRAM_START)
        self.free: dict[str, float] = defaultdict(float)
        self.busy: dict[str, float] = defaultdict(float)
        self.waits: dict[str, float] = defaultdict(float, start=self.now)

    def run(self, path: Path) -> None:
        boards = [(0.0, "")] * 6  # when each scoreboard clears, and what for
        copies, products, copied = [], [], 0.0  # when each group of asynchronous copies or products ends
        for instruction, active, passes, sectors in path.steps:
            name = instruction.name
            for awaited in instruction.waits:
                self._wait(*boards[awaited])
            read, done, cause = self.now, self.now + _ON_CHIP, "on chip"
            if not active:
                done = self.now
            elif passes:
                read = self._occupy("L1", passes)
                done = read + _ON_CHIP
                if sectors:
                    done, cause = self._occupy("L2", sectors * SECTOR / _LINK_BYTES) + self.latency, "loads"
                if name == "LDGSTS":
                    copied = max(copied, done)
            elif name in _UNITS:
                unit, cycles = _UNITS[name]
                if not instruction.written or instruction.written[0][0] != "U":
                    if unit != "special":
                        self.now = max(self.now, self.free[unit])
                    done = self._occupy(unit, cycles * self.turns) + _ON_CHIP / 2
            elif name in ("HGMMA", "HMMA"):
                done = self._product(instruction)
                products += [done] * ("gsb0" in instruction.sources)
            elif name == "LDGDEPBAR":
                copies.append(done := copied)
                cause = "loads"
            elif name == "DEPBAR" or instruction.modifiers[:1] == ("DEPBAR",):
                groups, cause = (copies, "loads") if name == "DEPBAR" else (products, "products")
                pending = int(instruction.sources[1], 16)
                self._wait(groups[-1 - pending] if len(groups) > pending else 0, cause)
            elif name in ("BAR", "MEMBAR"):
                self._wait(max(self.now, self.free["L1"]) + _BARRIER, "barriers")
            elif name in ("BRA", "CALL", "RET"):
                self.now += _BRANCH
            for board, time in ((instruction.until_read, read), (instruction.until_done, done)):
                if board is not None and time > boards[board][0]:
                    boards[board] = (time, cause if time == done else "on chip")
            self.now += max(instruction.stall, self.turns)
        self.busy["issue"] = len(path.steps) * self.turns
        self._wait(max(self.free.values(), default=0), "on chip")

    def _product(self, instruction: Instruction) -> float:
        """A tensor core makes 512 multiply-adds of 16 bits a cycle, and half as many of TF32."""
        if instruction.name == "HMMA":  # the older instruction reaches about two thirds of that
            self.now = max(self.now, self.free["tensor"])
            whole = instruction.modifiers[0] == "16816" or instruction.modifiers[::2] == ("1688", "TF32")
            return self._occupy("tensor", (6 if whole else 3) * self.turns)
        columns = int(instruction.modifiers[0].split("x")[1])
        shared_rows = columns + 64 * instruction.sources[0].startswith("gdesc")  # of 32 bytes
        operands = self._occupy("L1", shared_rows / 4 * self.turns)
        return max(operands, self._occupy("tensor", columns / 2 * self.turns)) + _PRODUCT

    def _occupy(self, unit: str, cycles: float) -> float:
        self.busy[unit] += cycles
        self.free[unit] = max(self.now, self.free[unit]) + cycles
        return self.free[unit]

    def _wait(self, time: float, cause: str) -> None:
        if time > self.now:
            self.waits[cause] += time - self.now
            self.now = time
