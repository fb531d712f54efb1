"""Ascend NPUs: torch-npu's fused operators, around the torch backend's matrix products.

torch-npu has no scan, and no convolution with a backward that we could use.
"""

from typing import Any

from ssm_megatron.ops import dispatch
from ssm_megatron.ops.backends.interface import Request
from ssm_megatron.ops.backends.npu import fused
from ssm_megatron.ops.backends.npu.norm import gated_rms_norm, swiglu
from ssm_megatron.ops.backends.torch.wide_conv import convolve_long

__all__ = ["convolve_long", "declines", "gated_rms_norm", "swiglu"]

_SHARED = ("conv_update", "modal_update", "scan_update", "causal_conv", "modal_conv", "selective_scan", "ssd")


def __getattr__(name: str) -> Any:
    if name not in _SHARED:
        raise AttributeError(name)
    return getattr(dispatch.load("triton" if dispatch.NPU.triton else "torch"), name)


def declines(request: Request) -> str | None:
    if reason := fused.cannot_serve(request.device_type):
        return reason
    if any(dtype.is_complex or dtype.itemsize > 4 for dtype in request.dtypes):
        return "an NPU has no float64; the torch and reference backends have it on other devices"
    shared = request.operator not in ("gated_rms_norm", "swiglu", "attention", "long_conv")
    if dispatch.NPU.triton and shared and (reason := dispatch.declines("triton", request)):
        return f"its option `triton` is on, and the Triton kernels decline: {reason}"
    return None
