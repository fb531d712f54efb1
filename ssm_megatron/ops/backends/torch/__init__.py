"""Chunked matrix products in plain torch, for any device. Each backward recomputes from the inputs."""

from ssm_megatron.ops.backends.interface import Request
from ssm_megatron.ops.backends.torch import modal as modal_conv
from ssm_megatron.ops.backends.torch import selective as selective_scan
from ssm_megatron.ops.backends.torch import ssd
from ssm_megatron.ops.backends.torch.conv import causal_conv
from ssm_megatron.ops.backends.torch.norm import gated_rms_norm
from ssm_megatron.ops.backends.torch.updates import conv_update, modal_update, scan_update

__all__ = [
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
    return None
