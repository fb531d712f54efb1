"""The questions that the rest of the code asks of a device."""

import os
import re
from typing import Any, ClassVar, NamedTuple

import torch


class Memory(NamedTuple):
    """Bytes of one device. The peak is this process's."""

    total: int
    peak: int


class Platform:
    """A kind of device. These answers suit any accelerator that torch runs; a subclass gives those that differ."""

    noun = "device"
    collectives: str  # the backend of torch.distributed
    visible_devices: str | None = None  # the variable that hides devices
    packages: tuple[str, ...] = ()  # whose versions the doctor reports
    peaks: ClassVar[dict[str, float]] = {}  # dense bfloat16 FLOP/s, by words of a device's name

    is_accelerator = True
    has_values = True  # without them, tensors are allocated but no kernel runs
    widest_float = torch.float64
    pins_uploads = False  # whether a table is pinned before it is copied to the device
    index_adds_in_float32 = False  # whether 16-bit values are widened where backward will call `index_add`

    preferred_backend = "torch"  # what "auto" tries first
    falls_back = True  # whether "auto" takes the torch backend when that one declines
    launches_on_current_device = False  # whether its kernels ignore their tensors' device
    triton: str | None = None  # the package that compiles Triton kernels for it
    attention = "torch"  # the module of ops/attention that serves it
    tunes_kernels = False
    has_cuda_extensions = False  # apex, Transformer Engine and torch's fused Adam
    speed_switches: tuple[str, ...] = ()  # those of a recipe's that it allows, of the ones that depend on the device
    self_tests = False  # whether training starts with the doctor's checks by default

    def __init__(self, type: str) -> None:
        self.type = type  # as in `device.type`

    @property
    def runtime(self) -> Any:
        return getattr(torch, self.type)

    def problem(self) -> str | None:
        """Why its runtime cannot be loaded, if it cannot."""
        return None

    def is_available(self) -> bool:
        return self.problem() is None and hasattr(torch, self.type) and self.runtime.is_available()

    def environment(self, timeout: float, deterministic: bool, tensor_parallel: bool) -> dict[str, str]:
        """The variables that its runtime must find when it starts. `timeout` is the process groups', in seconds."""
        return {}

    def compiler_problem(self) -> str | None:
        """Why `torch.compile` cannot make kernels for the current device, if it cannot."""
        return None

    def peak_flops(self, device_name: str) -> float | None:
        """That of the first entry of `peaks` whose words are all in the name."""
        words = set(re.findall(r"\w+", device_name))
        return next((peak for name, peak in self.peaks.items() if words.issuperset(name.split())), None)

    def device_count(self) -> int:
        return self.runtime.device_count()

    def local_device(self) -> torch.device:
        """That of this rank of torchrun's job."""
        return torch.device(self.type, int(os.environ.get("LOCAL_RANK", 0)))

    def current_device(self) -> torch.device:
        return torch.device(self.type, self.runtime.current_device())

    def use(self, device: torch.device) -> None:
        self.runtime.set_device(device)

    def device_name(self, device: torch.device) -> str:
        return self.runtime.get_device_name(device)

    def memory(self, device: torch.device) -> Memory:
        total = self.runtime.get_device_properties(device).total_memory
        return Memory(total, self.runtime.max_memory_allocated(device))

    def norm(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        """The 2-norm of all their elements, in float32."""
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors)).float())

    def manual_seed(self, seed: int) -> None:
        """Seeds the current device's generator, and no other."""
        self.runtime.manual_seed(seed)

    def initial_seed(self) -> int:
        return self.runtime.initial_seed()

    def get_rng_state(self) -> torch.Tensor:
        return self.runtime.get_rng_state(self.current_device())

    def set_rng_state(self, state: torch.Tensor) -> None:
        self.runtime.set_rng_state(state, self.current_device())
