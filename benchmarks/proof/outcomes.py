"""Keeps each test's outcome as it arrives, where pytest's own reports are written only at the end."""

import json
from pathlib import Path
from typing import Any


class Saver:
    """A pytest plug-in."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            with self.path.open("a") as file:
                line = {"test": report.nodeid, "outcome": report.outcome, "text": report.longreprtext}
                print(json.dumps(line), file=file)

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.pytest_runtest_logreport(report)


def read(path: Path) -> list[dict[str, str]]:
    """One for each test: its first failure, if it has any."""
    found: dict[str, dict[str, str]] = {}
    for line in map(json.loads, path.read_text().splitlines()):
        if found.get(line["test"], {}).get("outcome") != "failed":
            found[line["test"]] = line
    return list(found.values())
