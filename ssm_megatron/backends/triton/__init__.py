"""Triton kernels for NVIDIA and AMD GPUs, which also run on the CPU in Triton's interpreter."""

import torch

from ssm_megatron.backends.interface import Request
from ssm_megatron.backends.triton import modal as modal_conv
from ssm_megatron.backends.triton import selective as selective_scan
from ssm_megatron.backends.triton import ssd, tiles
from ssm_megatron.backends.triton.conv import causal_conv
from ssm_megatron.backends.triton.norm import gated_rms_norm
from ssm_megatron.backends.triton.shared_kernels import INTERPRETED

__all__ = ["causal_conv", "declines", "gated_rms_norm", "modal_conv", "selective_scan", "ssd"]


def declines(request: Request) -> str | None:
    if request.device_type != "cuda" and not (INTERPRETED and request.device_type == "cpu"):
        return (
            f"it needs a GPU and the tensors are on the {request.device_type}. Use the torch backend, "
            "or start the program with TRITON_INTERPRET=1 to run the kernels slowly on the CPU"
        )
    if torch.float64 in request.dtypes:
        return "it has no float64; the torch and reference backends do"
    if request.state_size > tiles.MAX_STATE_SIZE:
        return f"its largest state size is {tiles.MAX_STATE_SIZE}, not {request.state_size}; use the torch backend"
    return None
