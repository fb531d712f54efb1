"""Runs a function, or the command line, on several real ranks. They fork from a server that has done the imports."""

import contextlib
import datetime
import gc
import importlib
import multiprocessing.connection
import os
import queue
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from support import servers
from support.servers import warm_server  # noqa: F401
from support.simulator import COLLECTIVES
from support.simulator.transformer_engine.calling import calls

WITH_NPU_OPERATORS = "TESTS_BIND_NPU_OPERATORS"


def run_ranks(count, function, *arguments, timeout=240, device="cpu", transformer_engine=False, on_npus=False):
    """Each rank's result of `function(*arguments)`, on the CPU. The first failure, or the timeout, ends them all.

    With a `device` of "cuda" or "npu", each rank has a simulated one, and the job's backend is nccl or hccl.
    `transformer_engine` is true for the version that fits Megatron's, or names another.
    """
    device = "npu" if on_npus else device
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with _started(count, _rank, (count, folder, device, function, arguments), device, transformer_engine) as ranks:
            for rank, status in _as_they_end(ranks, timeout):
                errors = "\n".join(path.read_text() for path in sorted(folder.glob("*.error")))
                assert status == 0, f"rank {rank} exited with {status}\n{errors}"
        return [torch.load(folder / f"{rank}.result", "cpu", weights_only=False) for rank in range(count)]


def run_command(count, *words, timeout=240, device="cpu", transformer_engine=False):
    """`ssm-megatron WORDS` on each rank, as torchrun would start it. The status is that of the first to fail.

    The result's `stand_ins` are the names of the simulator's stand-ins for compiled functions that the ranks called.
    """
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with tempfile.TemporaryDirectory() as name:
        folder, words = Path(name), list(map(str, words))
        with _started(count, _command, (count, folder, store.port, words), device, transformer_engine) as ranks:
            status = next((status for _, status in _as_they_end(ranks, timeout) if status), 0)
        result = subprocess.CompletedProcess(words, status, *((folder / stream).read_text() for stream in "12"))
        result.stand_ins = {name for path in folder.glob("*.calls") for name in path.read_text().split()}
        return result


@contextlib.contextmanager
def _started(count, target, arguments, device, transformer_engine):
    environment, ranks = os.environ | servers.variables(device, transformer_engine), []
    try:
        for rank in range(count):
            start = (environment, transformer_engine, target, rank, arguments)
            ranks.append(servers.fork(_begin, start, device, transformer_engine))
        yield ranks
    finally:
        for process in ranks:
            process.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()


def _as_they_end(ranks, timeout):
    running = {process.sentinel: rank for rank, process in enumerate(ranks)}
    deadline = time.monotonic() + timeout
    while running:
        ended = multiprocessing.connection.wait(list(running), max(0, deadline - time.monotonic()))
        assert ended, f"ranks {list(running.values())} hung"
        rank = running.pop(ended[0])
        ranks[rank].join()
        yield rank, ranks[rank].exitcode


def _begin(environment, transformer_engine, target, rank, arguments):
    assert not transformer_engine or sys.modules.get("transformer_engine.pytorch"), "Transformer Engine did not import"
    os.setpgrp()  # Megatron starts helper processes, which must end with the rank
    gc.freeze()  # Megatron collects garbage as it saves, which would copy every inherited page
    os.environ.update(environment)
    importlib.import_module("support.interpreter")
    torch.set_num_threads(1)
    torch.default_generator.manual_seed(rank)  # ranks differ, as they do in a real job, but runs do not
    if environment.get(WITH_NPU_OPERATORS):
        sys.modules["torch_npu"] = importlib.import_module("support.ascend.operators").torch_npu()
    if writer := sys.modules.get(servers.WRITER):
        writer._results_queue = queue.Queue()  # else each rank spawns a manager, which takes seconds to start
    target(rank, *arguments)


def _rank(rank, count, folder, device, function, arguments):
    try:
        if device != "cpu":
            os.environ["LOCAL_RANK"] = str(rank)
            getattr(torch, device).set_device(rank)
        store, timeout = dist.FileStore(str(folder / "store"), count), datetime.timedelta(minutes=4)
        dist.init_process_group(COLLECTIVES[device], store=store, rank=rank, world_size=count, timeout=timeout)
        torch.save(function(*arguments), folder / f"{rank}.result")
        dist.barrier(device_ids=None if device == "cpu" else [rank])
    except BaseException:
        (folder / f"{rank}.error").write_text(f"rank {rank}:\n{traceback.format_exc()}")
        os._exit(1)
    os._exit(0)


def _command(rank, count, folder, port, words):
    place = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": True}
    os.environ.update({name: str(value) for name, value in place.items()}, GLOO_SOCKET_IFNAME="lo")
    for stream in (1, 2):
        os.dup2(os.open(folder / str(stream), os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    sys.argv = ["ssm-megatron", *words]
    try:
        importlib.import_module("ssm_megatron_launch.cli").main()
    finally:
        (folder / f"{rank}.calls").write_text(" ".join(calls))
