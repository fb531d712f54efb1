"""Lets one pytest run hold both the tests for the CPU and those for a GPU.

A process has its GPUs or not, and Triton interpreted or compiled, for good. So pytest hides the GPUs from itself, and
hands each test marked `gpu` to a second pytest that sees them. Under `-m gpu` it keeps them, and needs no second.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import pytest
import torch
from _pytest.runner import runtestprotocol

_HIDDEN, _CHANNEL = "TESTS_HIDDEN_FROM_GPUS", "TESTS_GPU_CHANNEL"
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "TRITON_INTERPRET")


def choose_devices(plugins):
    """Call it before anything asks torch for a GPU."""
    config = plugins.get_plugin("pytestconfig")
    if _CHANNEL in os.environ:
        plugins.register(_Serving(Connection(int(os.environ.pop(_CHANNEL)))))
    elif config.known_args_namespace.markexpr != "gpu" and torch.backends.cuda.is_built():
        # xdist's workers inherit the hiding, and so also what was hidden.
        before = json.loads(os.environ.setdefault(_HIDDEN, json.dumps({n: os.environ.get(n) for n in _VARIABLES})))
        os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
        if before["CUDA_VISIBLE_DEVICES"] != "":
            plugins.register(_Delegating(before))


class _Delegating:
    def __init__(self, variables):
        self.variables, self.process, self.stack = variables, None, contextlib.ExitStack()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if not item.get_closest_marker("gpu"):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in self._reports(item):
            item.ihook.pytest_runtest_logreport(report=report)
        item.session._setupstate.teardown_exact(nextitem)  # the last test kept its fixtures for this one
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def pytest_unconfigure(self):
        self.stack.close()

    def _reports(self, item):
        config = item.config
        if self.process is None:
            self._start(config)
        try:
            self.channel.send(item.nodeid)
            return [config.hook.pytest_report_from_serializable(config=config, data=d) for d in self.channel.recv()]
        except (EOFError, OSError):
            status, self.process = self.process.wait(), None  # the next test starts another
            self.log.seek(0)
            text = f"the pytest that has the GPUs ended with status {status}:\n{self.log.read()[-4000:]}"
            return [pytest.TestReport(item.nodeid, item.location, {}, "failed", text, "call")]

    def _start(self, config):
        self.channel, theirs = Pipe()
        self.log = self.stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        variables = (
            os.environ | self.variables | {_CHANNEL: str(theirs.fileno()), _HIDDEN: None, "PYTEST_ADDOPTS": None}
        )
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", "pytest", "-m", "gpu", f"--rootdir={config.rootpath}", *config.args],
                cwd=Path(config.invocation_params.dir),
                env={name: value for name, value in variables.items() if value is not None},
                pass_fds=[theirs.fileno()],
                stdout=self.log,
                stderr=self.log,
            )
        self.process = self.stack.enter_context(process)
        self.stack.enter_context(self.channel)  # closing it ends the process


class _Serving:
    def __init__(self, channel):
        self.channel = channel
        os.set_inheritable(channel.fileno(), False)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        items, config = {item.nodeid: item for item in session.items}, session.config
        with contextlib.suppress(EOFError):
            while True:
                reports = runtestprotocol(items[self.channel.recv()], log=False)
                self.channel.send([config.hook.pytest_report_to_serializable(config=config, report=r) for r in reports])
        return True
