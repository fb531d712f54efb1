"""Fills Triton's cache on every core, since tuning would compile our candidates and the peers' one by one.

Each process walks through all the cases on meta tensors, and compiles the kernels that no other has claimed.
"""

import contextlib
import hashlib
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks import peers
from benchmarks.figures import Figure, Record
from benchmarks.gpu import processes
from benchmarks.gpu.cases import Case
from benchmarks.gpu.device import Call, Device, Time


def warm(record: Record, cases: Sequence[Case], device: Device, deadline: float) -> bool:
    """Whether nothing went wrong. What is left at `deadline` compiles when it is first launched."""
    cores = len(os.sched_getaffinity(0))
    count, most = (1, 1) if record.toy else (min(cores, 32), sys.maxsize)
    began, target = time.monotonic(), device.compiler_target()
    with tempfile.TemporaryDirectory() as claims:
        workers = [processes.start(_compile, cases, target, Path(claims), most) for _ in range(count)]
        try:
            for worker in workers:
                worker.join(max(0, deadline - time.monotonic()))
            codes = [worker.exitcode for worker in workers]
        finally:
            for worker in workers:
                processes.stop(worker)
        note = f"kernels, ours and the peers': {len(os.listdir(claims))}"
    note += "; failed" if any(codes) else "; cut short" * (None in codes)
    record.add(Figure("Compiling ahead", f"{device.name()}, {count} at once", "s", time.monotonic() - began, note=note))
    return not any(codes)


class _Meta(Device):
    """Makes each call that a case would time."""

    type = "meta"

    def agree(self, what: str, ours: Call, *others: Call) -> float:
        return 0

    def peak_bytes(self, call: Call) -> int:
        return 0

    def times(self, calls: Mapping[str, Callable[[], object]]) -> dict[str, Time]:
        for call in calls.values():
            call()
        return dict.fromkeys(calls, Time(1, 1))


def _compile(cases: Sequence[Case], target: tuple[int, int], claims: Path, most: int) -> None:
    _compile_instead_of_launching(*target, claims, most)
    from benchmarks.compiled.candidates import each_candidate

    def compiles(case: Case) -> bool:
        try:
            list(case.measure(_Meta()))
        except Exception:
            traceback.print_exc()
            return False
        return True

    def compile_candidates(index: int) -> bool:
        """The tuner passes over a later candidate that does not compile. Each class of shape needs one length."""
        own = {case.label.rpartition(", ")[0] + case.name: case for case in cases}.values() if index else cases
        return all(list(map(compiles, own))) or index > 0

    sys.exit(not all(each_candidate(compile_candidates)))


def _compile_instead_of_launching(capability: int, multiprocessors: int, claims: Path, most: int) -> None:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler.errors import CompileTimeAssertionFailure
    from triton.runtime.errors import PTXASError

    from benchmarks.peers import interpreter
    from ssm_megatron.ops.backends.triton import platform

    peers.fla_conv()  # it asks the real driver about the device when it is imported
    interpreter.stand_in_for_cuda(peers.mamba_ssm().modules.values())
    # The count decides how mamba-ssm splits its heads, and so which kernels it needs.
    interpreter.PROPERTIES = SimpleNamespace(multi_processor_count=multiprocessors)
    platform.launches_on = lambda device: True  # meta tensors too
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    launch = triton.runtime.JITFunction.run

    def is_taken(*, key: Any, fn: Any, **_: Any) -> bool:
        if len(os.listdir(claims)) >= most:
            return True
        try:
            (claims / hashlib.sha256(f"{fn.module}.{fn.name}{key}".encode()).hexdigest()).touch(exist_ok=False)
        except FileExistsError:
            return True
        return False

    def compile_only(self: Any, *arguments: Any, **options: Any) -> None:
        launch(self, *arguments, **options | {"warmup": True})

    def every_configuration(self: Any, *arguments: Any, **options: Any) -> None:
        self.best_config = self.configs[0]  # mamba-ssm reads it
        for config in self.configs:
            with contextlib.suppress(CompileTimeAssertionFailure, PTXASError):  # as the autotuner does
                self.fn.run(*arguments, **options, **config.all_kwargs())

    triton.knobs.runtime.jit_cache_hook = is_taken
    triton.runtime.JITFunction.run, triton.runtime.Autotuner.run = compile_only, every_configuration
