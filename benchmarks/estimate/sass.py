"""Reads a kernel's sm_90 machine code, with the waits that the compiler wrote into each instruction."""

import re
from dataclasses import dataclass

_LINE = re.compile(
    r"^(?P<label>[.$][\w$.]+):"
    r"|/\*[0-9a-f]{4,}\*/\s+(?:@(?P<guard>\S+) )?(?P<opcode>[\w.]+) ?(?P<operands>[^;]*);"
    r"\s+/\* (?P<low>\w+) \*/\s+/\* (?P<high>\w+) \*/",
    re.MULTILINE,
)
_PREDICATE, _REGISTER = re.compile(r"U?P[\dT]"), re.compile(r"(U?R)(\d+|Z)")
_NO_SCOREBOARD = 7


@dataclass(frozen=True, eq=False, slots=True)
class Instruction:
    """`@P0 LDG.E.64 R2, desc[UR4][R6.64]` has the guard P0, the name LDG, the modifiers E and 64, and writes R2, R3."""

    guard: str | None
    name: str
    modifiers: tuple[str, ...]
    written: tuple[str, ...]
    sources: tuple[str, ...]
    target: int | None  # of a branch or a call
    stall: int  # cycles before the warp's next instruction
    until_done: int | None  # the scoreboard that it holds until its result arrives
    until_read: int | None  # and the one until it has read its sources
    waits: tuple[int, ...]  # for these scoreboards

    @property
    def width(self) -> int:
        """The bytes that a thread loads or stores."""
        sizes = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}
        if self.name in ("LDSM", "STSM"):
            return 4 * int(self.modifiers[-1]) if self.modifiers[-1] in ("2", "4") else 4
        return next((sizes[own] for own in self.modifiers if own in sizes), 4)


def parse(listing: str) -> list[Instruction]:
    """`listing` is what `nvdisasm --print-code --print-instruction-encoding` prints."""
    lines: list[re.Match[str]] = []
    labels = {}
    for line in _LINE.finditer(listing):
        if line["label"]:
            labels[line["label"]] = len(lines)
        else:
            lines.append(line)
    return [_instruction(line, labels) for line in lines]


def _instruction(line: re.Match[str], labels: dict[str, int]) -> Instruction:
    name, *modifiers = line["opcode"].split(".")
    name = name.removeprefix("U")  # the uniform datapath computes the same, once for a warp
    text, _, label = line["operands"].replace(".reuse", "").partition("`(")
    written, sources = _split(name, modifiers, re.findall(r"[^,\s]+", text))
    if name == "HFMA2" and sources[:2] == ["-RZ", "RZ"]:  # how the compiler sets a register to any 32 bits
        name, sources = "MOV", [hex(int(line["low"], 16) >> 32)]
    control = int(line["high"], 16) >> 41
    done, read = (None if own == _NO_SCOREBOARD else own for own in (control >> 5 & 7, control >> 8 & 7))
    waits = tuple(board for board in range(6) if control >> 11 + board & 1)
    target = labels.get(label.rstrip(") "))
    return Instruction(
        line["guard"], name, tuple(modifiers), tuple(written), tuple(sources), target, control & 15, done, read, waits
    )


def _split(name: str, modifiers: list[str], operands: list[str]) -> tuple[list[str], list[str]]:
    """What is written and what is read, with each register of a wide operand named."""
    if name in ("P2R", "R2P"):
        chosen = [f"P{bit}" for bit in range(7) if int(operands[-1], 16) >> bit & 1]
        return (operands[:1], operands[2:] + chosen) if name == "P2R" else (chosen, operands[1:])
    if name.endswith("SETP") or name == "PLOP3":
        return operands[:2], operands[2:]
    if name.startswith("VOTE"):
        return operands[:-1], operands[-1:]
    if name in ("BRA", "RET", "EXIT", "BAR", "WARPSYNC"):
        return [], operands
    destination = int(bool(operands and _PREDICATE.fullmatch(operands[0])))
    if len(operands) <= destination or not _REGISTER.fullmatch(operands[destination]):
        return operands[:destination], operands[destination:]
    rest, carries = operands[destination + 1 :], []
    while rest and _PREDICATE.fullmatch(rest[0]):
        carries.append(rest.pop(0))
    if name == "IMAD" and {"WIDE", "HI"} & {*modifiers}:
        rest[2:3] = consecutive(rest[2], 2)
    elif name == "CS2R" or (name in ("LDC", "IADD3", "I2F") and {"64", "U64"} & {*modifiers}):
        rest = [half for own in rest for half in consecutive(own, 2)]
    return [*consecutive(operands[destination], _registers(name, modifiers)), *operands[:destination], *carries], rest


def _registers(name: str, modifiers: list[str]) -> int:
    if name == "HGMMA":
        return int(modifiers[0].split("x")[1]) // 2
    if name == "HMMA" or "128" in modifiers or (name == "LDSM" and modifiers[-1] == "4"):
        return 4
    wide = name == "CS2R" or (name, modifiers[-1:]) == ("LDSM", ["2"]) or (name == "F2I" and "U64" in modifiers)
    return 2 if wide or {"64", "WIDE"} & {*modifiers} else 1


def consecutive(operand: str, count: int) -> list[str]:
    """The 32-bit words of an operand, lowest first. A negated one's upper words are inverted."""
    if found := re.fullmatch(r"([-~]?)(U?R)(\d+)", operand):
        return [operand] + [f"{found[1] and '~'}{found[2]}{int(found[3]) + word}" for word in range(1, count)]
    if found := re.fullmatch(r"c\[0x0\]\[(0x\w+)\]", operand):
        return [f"c[0x0][{int(found[1], 16) + 4 * word:#x}]" for word in range(count)]
    return [operand] + ["-0x1" if operand.startswith("-0x") else "RZ"] * (count - 1)
