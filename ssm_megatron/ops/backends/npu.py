"""Ascend NPUs: torch-npu's fused operators, around the torch backend's matrix products.

torch-npu has no scan, and no convolution with a backward that we could use. Each call of it comes after `require` has
checked its documented limits: the operators check few themselves, and some answer a breach with wrong numbers.
"""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ssm_megatron import platforms
from ssm_megatron.ops.backends import BackendError, Request

MAX_TOKENS, MAX_SEQUENCES = 2**20, 1024  # of one attention call
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_OPERATORS = ("npu_rms_norm", "npu_swiglu", "npu_fusion_attention")
_MASK_SIZE = 2048
_CAUSAL_FROM_THE_LAST_KEY = 3  # the `sparse_mode` called rightDownCausal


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


def causal_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, ends: tuple[Sequence[int], Sequence[int]] | None = None
) -> Tensor:
    """[B,L,heads,P], or [L,heads,P] with the ends of each sequence's queries and keys. Queries are the last tokens."""
    (heads, head_dim), keys = query.shape[-2:], key.shape[-3]
    limits = {
        f"one of float16, bfloat16 and float32, not {query.dtype}, {key.dtype} and {value.dtype}": (
            query.dtype == key.dtype == value.dtype and query.dtype in FLOATS
        ),
        f"a head size of at most 768, not {head_dim}": head_dim <= 768,
        f"at most 256 heads on a rank, not {heads}": heads <= 256,
        f"key heads that divide the {heads} heads, not {key.shape[-2]}": heads % key.shape[-2] == 0,
        f"1 to {MAX_TOKENS:,} keys in a sequence, not {keys:,}": 1 <= query.shape[-3] <= keys <= MAX_TOKENS,
        f"at most {MAX_SEQUENCES} packed sequences": ends is None or len(ends[0]) <= MAX_SEQUENCES,
        f"a dropout below 1, not {dropout}": 0 <= dropout < 1,
    }
    require("npu_fusion_attention", limits)
    packing = {} if ends is None else {"actual_seq_qlen": list(ends[0]), "actual_seq_kvlen": list(ends[1])}
    return torch_npu().npu_fusion_attention(
        *(tensor.contiguous() for tensor in (query, key, value)),
        heads,
        "BSND" if ends is None else "TND",
        atten_mask=_future(query.device),  # without it the mode is ignored, and attention is full
        scale=head_dim**-0.5,
        keep_prob=1 - dropout,
        sparse_mode=_CAUSAL_FROM_THE_LAST_KEY,
        **packing,
    )[0]


@functools.cache
def _future(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.bool, device=device).triu(1)
