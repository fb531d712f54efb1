"""The kinds of device that a job can run on: the CPU, CUDA or ROCm GPUs, and Ascend NPUs.

Code that has a tensor dispatches on its `device.type`. `Tensor.is_cuda` and `torch.cuda.is_available` are no guide:
torch-npu's `transfer_to_npu`, which MindSpeed loads, makes both true on an NPU.
"""

import contextlib
import importlib
import os
import platform
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


class Memory(NamedTuple):
    """Bytes of one device. The peak is this process's."""

    total: int
    peak: int


@dataclass(frozen=True)
class Platform:
    type: str  # as in `device.type`
    noun: str
    collectives: str  # the backend of torch.distributed
    visible_devices: str | None = None  # the variable that hides devices
    widest_float: torch.dtype = torch.float64

    @property
    def runtime(self) -> Any:
        return getattr(torch, self.type)

    @property
    def is_accelerator(self) -> bool:
        return self.type != "cpu"

    def device_count(self) -> int:
        return self.runtime.device_count()

    def local_device(self) -> torch.device:
        """That of this rank of torchrun's job."""
        return torch.device(f"{self.type}:{os.environ.get('LOCAL_RANK', 0)}" if self.is_accelerator else "cpu")

    def current_device(self) -> torch.device:
        return torch.device(self.type, self.runtime.current_device()) if self.is_accelerator else torch.device("cpu")

    def use(self, device: torch.device) -> None:
        if self.is_accelerator:
            self.runtime.set_device(device)

    def device_name(self, device: torch.device) -> str:
        return self.runtime.get_device_name(device) if self.is_accelerator else platform.machine()

    def manual_seed(self, seed: int) -> None:
        """Seeds the current device's generator, and no other."""
        (self.runtime if self.is_accelerator else torch.default_generator).manual_seed(seed)

    def initial_seed(self) -> int:
        return (self.runtime if self.is_accelerator else torch).initial_seed()

    def get_rng_state(self) -> torch.Tensor:
        return self.runtime.get_rng_state(self.current_device()) if self.is_accelerator else torch.get_rng_state()

    def set_rng_state(self, state: torch.Tensor) -> None:
        self.runtime.set_rng_state(state, self.current_device()) if self.is_accelerator else torch.set_rng_state(state)

    def memory(self, device: torch.device) -> Memory:
        if self.is_accelerator:
            total = self.runtime.get_device_properties(device).total_memory
            return Memory(total, self.runtime.max_memory_allocated(device))
        import resource  # absent on Windows

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Memory(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), peak)


CPU = Platform("cpu", "CPU", "gloo")
CUDA = Platform("cuda", "GPU", "nccl", "CUDA_VISIBLE_DEVICES")
NPU = Platform("npu", "NPU", "hccl", "ASCEND_RT_VISIBLE_DEVICES", torch.float32)

_failure: str | None = None


def torch_npu_problem() -> str | None:
    """Why torch-npu cannot be used, if it cannot. Importing it is what adds the device type."""
    global _failure
    if _failure and "torch_npu" not in sys.modules:  # a failed import is slow, and may be unsafe to repeat
        return _failure
    try:
        importlib.import_module("torch_npu")
    except Exception as error:  # without CANN's libraries it can raise anything
        if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
            return "torch-npu is not installed (it comes with the `npu` extra, and needs Ascend's CANN toolkit)"
        _failure = f"importing torch_npu fails with {type(error).__name__}: {error}"
        return _failure
    return None


def current() -> Platform:
    if torch_npu_problem() is None and hasattr(torch, "npu") and NPU.runtime.is_available():
        return NPU
    return CUDA if torch.cuda.is_available() else CPU


def made_current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Kernels launch on the current device."""
    return getattr(torch, device.type).device(device) if device.type in ("cuda", "npu") else contextlib.nullcontext()


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()
