"""Ascend NPUs, through torch-npu."""

import importlib
import math
import sys

import torch

from ssm_megatron.platforms.base import Platform

_HCCL_TICK = 68  # seconds; the first Atlas training products count in these


class Npu(Platform):
    noun = "NPU"
    collectives = "hccl"
    visible_devices = "ASCEND_RT_VISIBLE_DEVICES"
    packages = ("triton-ascend", "torch-npu", "mindspeed")

    widest_float = torch.float32
    pins_uploads = True  # torch-npu waits for its stream after a copy from memory that is not pinned
    index_adds_in_float32 = True  # Ascend does not document it for bfloat16

    preferred_backend = "npu"
    falls_back = False  # the torch backend would lose float64 unnoticed, or ignore a switch
    triton = "triton-ascend"
    attention = "products"  # torch's own attention is one more fused operator here
    launches_on_current_device = self_tests = True

    _import_failure: str | None = None

    def problem(self) -> str | None:
        """Importing torch-npu is what adds the device type."""
        if self._import_failure and "torch_npu" not in sys.modules:  # it is slow, and may be unsafe to repeat
            return self._import_failure
        try:
            importlib.import_module("torch_npu")
        except Exception as error:  # without CANN's libraries it can raise anything
            if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
                return "torch-npu is not installed (it comes with the `npu` extra, and needs Ascend's CANN toolkit)"
            self._import_failure = f"importing torch_npu fails with {type(error).__name__}: {error}"
            return self._import_failure
        return None

    def environment(self, timeout: float, deterministic: bool, tensor_parallel: bool) -> dict[str, str]:
        """HCCL has time limits of its own beside a process group's, and accepts only some values."""
        earlier = max(1, math.ceil(timeout) - 1)  # unless it gives up before the group's watchdog, it logs no cause
        return {
            "HCCL_EXEC_TIMEOUT": str(min(earlier // _HCCL_TICK, 255) * _HCCL_TICK or earlier),
            "HCCL_CONNECT_TIMEOUT": str(min(max(math.ceil(timeout), 120), 7200)),
        } | ({"HCCL_DETERMINISTIC": "true"} if deterministic else {})


NPU = Npu("npu")
