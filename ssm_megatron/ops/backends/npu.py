"""Ascend NPUs: torch-npu's fused operators, around the torch backend's matrix products.

torch-npu has no scan, and no convolution with a backward that we could use. Each call of it comes after `require` has
checked its documented limits: the operators check few themselves, and some answer a breach with wrong numbers.
"""

import importlib
from typing import Any

import torch

from ssm_megatron import platforms
from ssm_megatron.ops.backends import BackendError, Request

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_OPERATORS = ("npu_rms_norm", "npu_swiglu", "npu_fusion_attention")


def torch_npu() -> Any:
    return importlib.import_module("torch_npu")


def declines(request: Request) -> str | None:
    if problem := platforms.NPU.problem():
        return problem
    if missing := [name for name in _OPERATORS if not hasattr(torch_npu(), name)]:
        return f"this torch-npu has no {missing[0]}"
    if request.device_type != "npu" and not _has_kernels(request.device_type):
        return f"it needs an Ascend NPU, and the tensors are on the {request.device_type}"
    if any(dtype.is_complex or dtype.itemsize > 4 for dtype in request.dtypes):
        return "an NPU has no float64; the torch and reference backends have it on other devices"
    return None


def _has_kernels(device_type: str) -> bool:
    """The dispatcher knows which devices an operator serves."""
    name = getattr(torch_npu().npu_rms_norm, "_qualified_op_name", None)
    key = torch._C._dispatch_key_for_device(device_type)
    return name is None or torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def require(operator: str, limits: dict[str, bool]) -> None:
    for limit, holds in limits.items():
        if not holds:
            switch = operator.removeprefix("npu_")
            advice = f"set kernels.npu.{switch} to false, or give --npu {switch}=false, for plain torch"
            raise BackendError(f"{operator} needs {limit}; {advice}")
