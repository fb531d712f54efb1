"""The CPU, which is one device however many ranks share it."""

import os
import platform
import sys

import torch

from ssm_megatron.platforms.base import Memory, Platform


class Cpu(Platform):
    noun = "CPU"
    collectives = "gloo"
    is_accelerator = False

    def local_device(self) -> torch.device:
        return torch.device(self.type)

    def current_device(self) -> torch.device:
        return torch.device(self.type)

    def device_name(self, device: torch.device) -> str:
        return platform.machine()

    def memory(self, device: torch.device) -> Memory:
        import resource  # absent on Windows

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Memory(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), peak)

    def norm(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        """torch's own norm adds serially here, and is 0.2% short at 16M elements. Its sum adds in a tree."""
        return torch.stack([tensor.float().square().sum() for tensor in tensors]).sum().sqrt()

    def manual_seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def initial_seed(self) -> int:
        return torch.initial_seed()

    def get_rng_state(self) -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: torch.Tensor) -> None:
        torch.set_rng_state(state)


CPU = Cpu("cpu")
