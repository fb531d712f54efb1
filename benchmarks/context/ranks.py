"""Runs a function on several processes of one thread each. They fork from a server that has done the imports."""

import gc
import importlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import tempfile
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from benchmarks.measure import Key, seconds_in_turn

Result = TypeVar("Result")
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch._dynamo", "ssm_megatron_launch.train.loop", "benchmarks.context.layers"])


def start_server() -> None:
    """Returns at once, so that the server's imports run beside the caller's."""
    multiprocessing.forkserver.ensure_running()


def on_ranks(count: int, function: Callable[..., Result], *arguments: Any, backend: str = "gloo") -> list[Result]:
    """Each rank's result. The first failure ends them all, since the others would wait for it."""
    return _on_some(range(count), count, backend, function, arguments)


def as_fake_rank(rank: int, count: int, function: Callable[..., Result], *arguments: Any) -> Result:
    """One rank's result, in a job whose other ranks do not exist."""
    return _on_some([rank], count, "fake", function, arguments)[0]


def _on_some(
    ranks: Sequence[int], count: int, backend: str, function: Callable[..., Result], arguments: Any
) -> list[Result]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = {
            rank: _context.Process(target=_rank, args=(rank, count, backend, folder, function, arguments))
            for rank in ranks
        }
        running = {}
        try:
            for rank, process in processes.items():
                process.start()
                running[process.sentinel] = rank
            while running:
                ended = multiprocessing.connection.wait(list(running))
                rank = running.pop(next(sentinel for sentinel in running if sentinel in ended))
                processes[rank].join()
                if status := processes[rank].exitcode:
                    raise RuntimeError(f"rank {rank} of {count} ended with status {status} in {function.__name__}")
        finally:
            for rank in running.values():
                processes[rank].kill()
                processes[rank].join()
        return [pickle.loads((folder / str(rank)).read_bytes()) for rank in ranks]


def _rank(rank: int, count: int, backend: str, folder: Path, function: Callable[..., Any], arguments: Any) -> None:
    gc.freeze()  # a collection would copy every inherited page
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="megatron|torch")  # every rank would repeat them
    try:
        if backend == "fake":
            importlib.import_module("torch.testing._internal.distributed.fake_pg")  # registers it
        dist.init_process_group(
            backend, store=dist.FileStore(str(folder / "store"), count), rank=rank, world_size=count
        )
        (folder / str(rank)).write_bytes(pickle.dumps(function(*arguments)))
        dist.barrier()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    dist.destroy_process_group()


def seconds_of_slowest(calls: Mapping[Key, Callable[[], object]], rounds: int) -> dict[Key, float]:
    """Each call's median time until all ranks have finished it."""

    def together(call: Callable[[], object]) -> Callable[[], object]:
        return lambda: (call(), dist.barrier())

    dist.barrier()
    return seconds_in_turn({key: together(call) for key, call in calls.items()}, rounds)
