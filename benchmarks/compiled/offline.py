"""Compiles, with no GPU, exactly the kernels that the operators would launch. TRITON_INTERPRET must be unset.

Only the driver is replaced, so arguments go through Triton's own specialisation.
"""

import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import triton

from ssm_megatron.ops.backends.triton import platform


@dataclass(frozen=True)
class Compiled:
    kernel: Any
    constants: dict[str, str]

    def report(self) -> dict[str, Any]:
        registers, spilled, products = self._amd() if "cubin" not in self.kernel.asm else self._nvidia()
        found = {"kernel": self.kernel.name, "shared": self.kernel.metadata.shared, "registers": registers}
        if code := self.kernel.asm.get("ptx"):
            found |= {"asynchronous": "cp.async" in code, "atomics": bool(re.search(r"\b(atom|red)\.", code))}
        return found | {"spilled": spilled, "matmul": products, **self.constants}

    def listing(self) -> str:
        """NVIDIA's machine code, with its encoding. Disassembling is slow, so Triton's cache keeps the text."""
        cache, name = triton.runtime.cache.get_cache_manager(self.kernel.hash), f"{self.kernel.name}.listing"
        options = ("--print-code", "--print-instruction-encoding")
        path = cache.get_file(name) or cache.put(self._dump(triton.knobs.nvidia.nvdisasm.path, *options), name)
        return Path(path).read_text()

    def _amd(self) -> tuple[int, int, list[str]]:
        assembly = self.kernel.asm["amdgcn"]
        registers, spills = (re.findall(rf"\.vgpr_{key}:\s+(\d+)", assembly)[0] for key in ("count", "spill_count"))
        return int(registers), 4 * int(spills), ["mfma"] * ("v_mfma" in assembly)

    def _nvidia(self) -> tuple[int, int, list[str]]:
        usage = self._dump(triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage")
        registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
        return (
            registers,
            stack,
            [name for name in ("wgmma", "tcgen05.mma", "mma.sync") if name in self.kernel.asm["ptx"]],
        )

    def _dump(self, *command: str) -> str:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(self.kernel.asm["cubin"])
            cubin.flush()
            return subprocess.run([*command, cubin.name], capture_output=True, text=True, check=True).stdout


@dataclass(frozen=True)
class OfflineDriver:
    target: Any

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def compile_instead_of_launching(target: Any, on_new: Callable[[Compiled], object]) -> None:
    """For the rest of the process."""
    triton.runtime.driver.set_active(OfflineDriver(target))
    run, seen = triton.runtime.JITFunction.run, set()

    def compile_only(self: Any, *arguments: Any, grid: Any, warmup: bool, **options: Any) -> None:
        kernel = run(self, *arguments, grid=grid, warmup=True, **options)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            named = {key: str(value) for key, value in options.items() if key.isupper() and not torch.is_tensor(value)}
            on_new(Compiled(kernel, named))

    triton.runtime.JITFunction.run = compile_only
    platform.launches_on = lambda device: True  # meta tensors too
    if target.backend == "hip":
        torch.version.hip = "offline"
