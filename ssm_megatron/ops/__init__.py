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
    backend: "reference", "torch", "triton", "npu" or "auto"; or a `Backend`, which also holds switches.
    gradient_out: by argument, where backward may write its gradient, from `backends.splitting.split`. It spares
        the Triton backend a concatenation, and changes no result.

A decode step's cache may be a strided view, of any float type: sums are at least float32, and only what is stored is
rounded. `slots` [B] gives each row's index among the S of the cache, no index twice; without it S = B. A row with a
negative slot is padding: it gives zero and changes nothing. A step reads no value on the host, so a CUDA graph can
capture it. It is not differentiable.
"""

from ssm_megatron.ops.backends import Backend, BackendError, NpuOptions
from ssm_megatron.ops.conv.operator import causal_conv, conv_update
from ssm_megatron.ops.delta.operator import delta_rule, delta_rule_update
from ssm_megatron.ops.dispatch import set_npu_options
from ssm_megatron.ops.long_conv.operator import long_conv
from ssm_megatron.ops.mamba3.operator import mamba3, mamba3_update
from ssm_megatron.ops.modal.operator import modal_conv, modal_update
from ssm_megatron.ops.norm.operator import gated_rms_norm
from ssm_megatron.ops.selective.operator import selective_scan
from ssm_megatron.ops.ssd.operator import scan_update, ssd
from ssm_megatron.ops.swiglu.operator import swiglu

__all__ = [
    "Backend",
    "BackendError",
    "NpuOptions",
    "causal_conv",
    "conv_update",
    "delta_rule",
    "delta_rule_update",
    "gated_rms_norm",
    "long_conv",
    "mamba3",
    "mamba3_update",
    "modal_conv",
    "modal_update",
    "scan_update",
    "selective_scan",
    "set_npu_options",
    "ssd",
    "swiglu",
]
