"""One Markdown file, from whatever the stages have saved."""

import collections
import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchmarks import figures
from benchmarks.peers.download import CHECKOUT
from benchmarks.proof import outcomes

NAME = "report.md"
_QUOTED_LINES, _QUOTED_FAILURES = 30, 20


def machine(toy: bool) -> dict[str, str]:
    gpus = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    return {
        "GPU": "none: a rehearsal on the CPU, whose figures mean nothing" if toy else _printed(gpus),
        "Host": f"{len(os.sched_getaffinity(0))} cores, {platform.machine()}",
        "Python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in ("torch", "triton")},
        "Commit": _printed(["git", "-C", str(CHECKOUT), "describe", "--always", "--dirty"]),
    }


def _printed(command: list[str]) -> str:
    done = shutil.which(command[0]) and subprocess.run(command, capture_output=True, text=True, check=False)
    return "; ".join(done.stdout.splitlines()) if done and done.returncode == 0 else "unknown"


def write(output: Path, stages: Mapping[str, str]) -> None:
    parts = [part for stage, about in stages.items() for part in _section(output, stage, about)]
    (output / NAME).write_text("\n\n".join(["# ssm-megatron on this machine", *parts]) + "\n", encoding="utf-8")


def _section(output: Path, stage: str, about: str) -> Iterator[str]:
    yield f"## {stage.capitalize()}: {about}"
    if not (output / f"{stage}.json").exists():
        yield "This stage has not run."
        return
    facts, results = json.loads((output / f"{stage}.json").read_text()), output / f"{stage}.jsonl"
    yield f"**This stage {facts['status']}**" + (f", in {facts['seconds']:.0f} s." if facts["seconds"] else ".")
    yield "\n".join(f"- {name}: {value}" for name, value in facts["machine"].items())
    if stage == "operators":
        yield from _tests(outcomes.read(results))
    elif found := figures.read(results):
        yield figures.table(found)
    if facts["status"] != "passed" and (log := output / f"{stage}.log").exists():
        yield f"The end of {log.name}:"
        yield _quoted(log.read_text(errors="replace"))


def _tests(found: list[dict[str, str]]) -> Iterator[str]:
    by_file: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for test in found:
        by_file[test["test"].partition("::")[0]][test["outcome"]] += 1
    rows = [
        f"| {name} | {own['passed']} | {own['failed']} | {own['skipped']} |" for name, own in sorted(by_file.items())
    ]
    yield "\n".join(["| Tests | Passed | Failed | Skipped |", "| --- | --- | --- | --- |", *rows])
    for index, test in enumerate(test for test in found if test["outcome"] == "failed"):
        yield _quoted(f"FAILED {test['test']}")
        if index < _QUOTED_FAILURES:
            yield _quoted(test["text"])


def _quoted(text: str) -> str:
    """Its last lines, indented: unlike a fence, no text can end that."""
    return textwrap.indent("\n".join(text.splitlines()[-_QUOTED_LINES:]), "    ")
