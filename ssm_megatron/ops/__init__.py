"""The public operators. Each checks its arguments, picks a backend and applies context parallelism.

B batch, L tokens, C channels, H heads, P head size, N state size, G groups, W taps, S sequences (B, or
the number of documents when packed). Inputs may have any strides and are never changed, but for the
state that a decode step (`*_update`) advances.

Arguments that the sequence operators share:
    state: the entering state of each sequence; zeros if None.
    return_state: also return each sequence's leaving state. Gradients flow through both states.
    cu_seqlens: document boundaries [S+1] for B = 1. Each document gives what it would give alone.
    mask: [B,L] bool. A False token gives zero and leaves every state as it was. Padding may be at either
        end of a sequence, not inside it.
    cp: the tensors are this rank's tokens; `cu_seqlens` and `state` describe the whole sequence.
    backend: "reference", "torch", "triton", "npu" or "auto".
"""

from ssm_megatron.ops.backends import choices
from ssm_megatron.ops.conv import causal_conv
from ssm_megatron.ops.dispatch import BackendError, set_npu_options
from ssm_megatron.ops.long_conv import long_conv
from ssm_megatron.ops.mamba1 import selective_scan
from ssm_megatron.ops.mamba2 import ssd
from ssm_megatron.ops.modal import modal_conv
from ssm_megatron.ops.norm import gated_rms_norm
from ssm_megatron.ops.updates import conv_update, modal_update, scan_update
from ssm_megatron.parallel.board import JobBoard

choices.board = JobBoard()

__all__ = [
    "BackendError",
    "causal_conv",
    "conv_update",
    "gated_rms_norm",
    "long_conv",
    "modal_conv",
    "modal_update",
    "scan_update",
    "selective_scan",
    "set_npu_options",
    "ssd",
]
