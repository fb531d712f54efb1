"""Servers that have done the slow imports, from which tests fork their processes."""

import contextlib
import functools
import multiprocessing
import os
import sys
import threading
from multiprocessing import forkserver, resource_tracker
from unittest import mock

from support import simulator

WRITER = "megatron.core.dist_checkpointing.strategies.filesystem_async"
_PRELOADED = [
    "torch",
    "torch._dynamo",
    "pytest",
    "hypothesis",
    "support.usable",
    *(f"ssm_megatron.ops.{name}.triton" for name in ("conv", "modal", "norm", "selective", "ssd")),
    "ssm_megatron_launch.train.loop",
    "ssm_megatron_launch.train.launcher",
    "ssm_megatron_launch.monitoring.events",
    WRITER,
]
warm_server = multiprocessing.get_context("forkserver")
warm_server.set_forkserver_preload(_PRELOADED)
_starting = threading.Lock()


def variables(device, transformer_engine):
    """What a process on this kind of device adds to the environment."""
    assert device == "cuda" or not transformer_engine
    return {} if device == "cpu" else simulator.environment(device, transformer_engine)


@functools.cache
def _server(device, transformer_engine):
    """Each kind of machine has its own, since Megatron looks at the machine as it is imported."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload(_PRELOADED)
    resource_tracker.ensure_running()
    with mock.patch.dict(os.environ, variables(device, transformer_engine)):
        server.ensure_running()
    return server


def fork(target, arguments, device="cpu", transformer_engine=False):
    """A started process."""
    process = warm_server.Process(target=target, args=arguments)
    with _starting, contextlib.ExitStack() as stack:
        if device != "cpu":  # multiprocessing knows of only one server
            # It also gives a child, and from Python 3.12 a server, this process's path in place of their own.
            folders = variables(device, transformer_engine)["PYTHONPATH"].split(os.pathsep)
            stack.enter_context(mock.patch.object(sys, "path", [*sys.path, *folders]))
            connect = _server(device, transformer_engine).connect_to_new_process
            stack.enter_context(mock.patch.object(forkserver, "connect_to_new_process", connect))
        process.start()
    return process
