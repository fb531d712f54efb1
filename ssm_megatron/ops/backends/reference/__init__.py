"""The definitions, one token at a time. Slow, float64 capable, and differentiated by autograd alone."""

from ssm_megatron.ops.backends.interface import Request
from ssm_megatron.ops.backends.loop_scan import LoopScan
from ssm_megatron.ops.backends.reference.conv import causal_conv
from ssm_megatron.ops.backends.reference.norm import gated_rms_norm
from ssm_megatron.ops.backends.reference.scans import modal_loop, selective_loop, ssd_loop
from ssm_megatron.ops.backends.torch.updates import conv_update, modal_update, scan_update  # one token is no loop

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

ssd = LoopScan(ssd_loop)
selective_scan = LoopScan(selective_loop)
modal_conv = LoopScan(modal_loop)


def declines(request: Request) -> str | None:
    return None
