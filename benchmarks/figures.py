"""What a benchmark reports. Figures go to disk one by one, so a run that is cut short keeps what it measured."""

import dataclasses
import json
import operator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

_HOLDS = {">=": operator.ge, "<=": operator.le}


@dataclass(frozen=True)
class Figure:
    """Ours beside a peer that was measured in the same run. The peer may be a bound, or ours in a base case."""

    name: str  # figures that share a name share a plot
    case: str
    unit: str = ""
    ours: float | None = None
    peer: str = ""
    theirs: float | None = None
    ratio_of: Literal["theirs/ours", "ours/theirs"] = "theirs/ours"
    target: tuple[Literal[">=", "<="], float] | None = None  # for the ratio; for `ours` if there is no peer
    note: str = ""  # such as a peer's best chunk size, or why nothing was measured
    x: float | None = None  # the case's position on a plot's axis, such as its tokens
    series: str = ""  # which line of that plot
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def ratio(self) -> float | None:
        if not self.ours or not self.theirs:
            return None
        return self.theirs / self.ours if self.ratio_of == "theirs/ours" else self.ours / self.theirs

    @property
    def met(self) -> bool | None:
        value = self.ratio if self.peer else self.ours
        return None if self.target is None or value is None else _HOLDS[self.target[0]](value, self.target[1])


class Record:
    """Handed to a section's `run`. With `toy`, the section takes the smallest sizes that reach all its code."""

    def __init__(self, path: Path, toy: bool) -> None:
        self.path, self.toy = path, toy

    def add(self, figure: Figure) -> None:
        with self.path.open("a") as file:
            print(json.dumps(dataclasses.asdict(figure)), file=file)
        print("  ".join(cell for cell in _cells(figure) if cell), flush=True)


def read(path: Path) -> list[Figure]:
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    return [Figure(**row | {"target": row["target"] and tuple(row["target"])}) for row in rows]


def _amount(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    return f"{value:,.0f} {unit}".strip() if abs(value) >= 1000 else f"{value:.3g} {unit}".strip()


def _cells(figure: Figure) -> list[str]:
    target = "" if figure.target is None else "{} {:g}".format(*figure.target)
    return [
        figure.name,
        figure.case,
        _amount(figure.ours, figure.unit) or "not measured",
        f"{figure.peer} {_amount(figure.theirs, figure.unit)}".strip(),
        _amount(figure.ratio, ""),
        target + {True: " met", False: " MISSED", None: ""}[figure.met],
        figure.note,
    ]


def table(figures: list[Figure]) -> str:
    """Markdown, padded so that it also reads in a terminal."""
    rows = [["Figure", "Case", "Ours", "Peer", "Ratio", "Target", "Note"], *map(_cells, figures)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
