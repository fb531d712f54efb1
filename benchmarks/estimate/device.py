"""A device for the cases of `benchmarks.gpu`, whose times are estimates. TRITON_INTERPRET must be unset."""

from collections.abc import Callable, Iterable, Mapping
from types import ModuleType, SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from benchmarks import peers
from benchmarks.compiled.offline import OfflineDriver
from benchmarks.estimate import h100, launches
from benchmarks.gpu.device import Call, Device, Gpu, Time
from benchmarks.peers import fla, interpreter
from ssm_megatron.ops.backends.triton import platform


def pretend_h100() -> None:
    """For the rest of the process."""
    fla.describe_h100(h100.MOST_SHARED)
    peers.fla_conv()  # it asks the real driver about the device when it is imported
    interpreter.stand_in_for_cuda(peers.mamba_ssm().modules.values())
    interpreter.PROPERTIES = SimpleNamespace(multi_processor_count=h100.MULTIPROCESSORS)
    platform.launches_on = lambda device: True  # meta tensors too
    triton.runtime.driver.set_active(OfflineDriver(GPUTarget("cuda", 90, 32)))


class Estimating(Device):
    type = "meta"
    copy_bytes = Gpu.copy_bytes

    def __init__(self, latency: str, with_peers: bool = True, configurations: int = 0) -> None:
        self.latency, self.with_peers, self.configurations = latency, with_peers, configurations
        self.launches: dict[str, list[h100.Estimate]] = {}  # of the latest calls

    def agree(self, what: str, ours: Call, *others: Call) -> float:
        return 0

    def peak_bytes(self, call: Call) -> int:
        return 0

    def retune(self, peer: Iterable[ModuleType]) -> None:
        """Every launch is tuned."""

    def times(self, calls: Mapping[str, Callable[[], object]]) -> dict[str, Time]:
        self.launches = {
            name: launches.estimate(call, self.latency, self.configurations)
            for name, call in calls.items()
            if self.with_peers or name in ("ours", "copy")
        }
        return {name: Time(sum(own.milliseconds for own in found), 0) for name, found in self.launches.items()}
