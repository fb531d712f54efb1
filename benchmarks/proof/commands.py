"""Runs commands from a checkout that is not installed."""

import contextlib
import importlib.util
import os
import platform
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.peers import download


def bare_environment(scratch: Path) -> dict[str, str]:
    """Maps the project's packages, and where its dependencies are not installed, adds the gathered ones."""
    (scratch / "ssm_megatron_recipes").symlink_to(download.CHECKOUT / "configs")
    paths = [download.CHECKOUT, download.CHECKOUT / "launch", download.CHECKOUT / "patches", scratch]
    if not all(map(importlib.util.find_spec, ("ssm_megatron_launch", "hypothesis", "xdist"))):
        paths += map(download.folder, download.runtime("{}.{}".format(*sys.version_info), platform.machine()))
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join([*map(str, paths), *inherited]), "PYTHONUNBUFFERED": "1"}


def run_logged(command: Sequence[str], log: Path, seconds: float, environment: Mapping[str, str]) -> int | None:
    """The exit status, or None if the time ran out. Whatever the command started ends with it."""
    with log.open("w") as file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        process = subprocess.Popen(command, env=environment, cwd=download.CHECKOUT, process_group=0, **streams)  # type: ignore[call-overload]
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
