"""Prints the estimated time of each launch in some of the cases, and what that time goes to."""

import argparse
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from benchmarks import estimate

if TYPE_CHECKING:
    from benchmarks.estimate.h100 import Estimate

_FACTS = ("programs", "warps", "resident", "registers", "spilled", "shared", "instructions")
_LEGEND = """
All times are estimates in ms, at a low and a high memory latency. `resident` is programs on a multiprocessor, and
`instructions` are those of one warp. `busy` is how long each resource works, so the largest is a floor. `waits` are
shares of the time of a program that runs alone, at the high latency."""


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.estimate", description=__doc__, epilog=_LEGEND)
    parser.add_argument("pattern", help="a regular expression for the cases, such as '^SSD.*Nemotron.*32,768'")
    parser.add_argument("--peers", action="store_true", help="theirs too; the first time compiles for minutes")
    arguments = parser.parse_args()
    named = {f"{case.name}: {case.label}": case for case in estimate.every_case()}
    chosen = {name: case for name, case in named.items() if re.search(arguments.pattern, name)}
    if not chosen:
        parser.error("no case matches; choose from\n" + "\n".join(named))
    os.environ.pop("TRITON_INTERPRET", None)
    from benchmarks.estimate import device, h100

    device.pretend_h100()
    for name, case in chosen.items():
        low, high = devices = [device.Estimating(latency, arguments.peers) for latency in h100.LATENCIES]
        for own in devices:
            list(case.measure(own))
        for who in low.launches:
            if who != "copy":
                print(f"\n{name}: {who}\n{_table(low.launches[who], high.launches[who])}", flush=True)
    print(_LEGEND)


def _table(low: Sequence["Estimate"], high: Sequence["Estimate"]) -> str:
    rows = [["launch", "low", "high", "MB", *_FACTS, "busy", "waits"]]
    kernels = ([own for own in found if "programs" in own.facts] for found in (low, high))
    for fast, slow in zip(*kernels, strict=True):
        facts = [f"{slow.facts['bytes'] / 1e6:,.0f}", *(f"{slow.facts[key]:,.0f}" for key in _FACTS)]
        times = [f"{own.milliseconds:.3f}" for own in (fast, slow)]
        rows.append([slow.name, *times, *facts, _largest(slow.busy, ".2f"), _largest(slow.waits, ".0%")])
    between = [[own for own in found if "programs" not in own.facts] for found in (low, high)]
    for name, lists in ((f"{len(between[1])} of torch's", between), ("all", [list(low), list(high)])):
        times = [f"{sum(own.milliseconds for own in found):.3f}" for found in lists]
        rows.append([name, *times, f"{sum(own.facts.get('bytes', 0) for own in lists[1]) / 1e6:,.0f}"])
    widths = [max(map(len, column)) for column in itertools.zip_longest(*rows, fillvalue="")]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _largest(amounts: Mapping[str, float], style: str) -> str:
    return ", ".join(f"{key} {amounts[key]:{style}}" for key in sorted(amounts, key=lambda key: -amounts[key])[:4])


if __name__ == "__main__":
    main()
