"""Triton kernels for NVIDIA and AMD GPUs and Ascend NPUs, which also run on the CPU in Triton's interpreter."""

import torch

from ssm_megatron.ops.backends.interface import Request
from ssm_megatron.ops.backends.triton import modal as modal_conv
from ssm_megatron.ops.backends.triton import selective as selective_scan
from ssm_megatron.ops.backends.triton import ssd, tiles
from ssm_megatron.ops.backends.triton.conv import causal_conv
from ssm_megatron.ops.backends.triton.norm import gated_rms_norm
from ssm_megatron.ops.backends.triton.platform import ASCEND, INTERPRETED
from ssm_megatron.ops.backends.triton.updates import conv_update, modal_update, scan_update

__all__ = [
    "ASCEND",
    "causal_conv",
    "conv_update",
    "declines",
    "gated_rms_norm",
    "modal_conv",
    "modal_update",
    "scan_update",
    "selective_scan",
    "ssd",
]


def declines(request: Request) -> str | None:
    if request.device_type == "npu" and not ASCEND:
        return "on an NPU it needs triton-ascend in place of the triton package; see docs/triton-ascend.md"
    if request.device_type == "cuda" and ASCEND:
        return "the installed Triton is triton-ascend, which compiles for no GPU; install triton in its place"
    if request.device_type not in ("cuda", "npu") and not (INTERPRETED and request.device_type == "cpu"):
        return (
            f"it needs {'an NPU' if ASCEND else 'a GPU'} and the tensors are on the {request.device_type}. Use the "
            "torch backend, or start the program with TRITON_INTERPRET=1 to run the kernels slowly on the CPU"
        )
    if torch.float64 in request.dtypes:
        return "it has no float64; the torch and reference backends do"
    if ASCEND and request.state_size > (largest := tiles.ASCEND_STATE_SIZES.get(request.operator, request.state_size)):
        return (
            f"its largest state size within Ascend's on-chip memory is {largest}, not {request.state_size}; "
            "use the npu backend without its triton option"
        )
    if request.state_size > tiles.MAX_STATE_SIZE:
        return f"its largest state size is {tiles.MAX_STATE_SIZE}, not {request.state_size}; use the torch backend"
    return None
