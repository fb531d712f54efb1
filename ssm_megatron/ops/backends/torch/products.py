"""Matrix products, from the faster of the two libraries in torch's CPU build.

torch gives float32 products to MKL, which uses AVX-512 only on Intel's processors. oneDNN uses it wherever it is, and
on AMD's that halves the time of a large product.
"""

import math
from pathlib import Path

import torch
from torch import Tensor

_LEAST_WORK = 2**22  # multiplications for one matrix of a batch; fewer do not pay for oneDNN's longer call


def _mkl_leaves_avx512_unused() -> bool:
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    try:
        with Path("/proc/cpuinfo").open() as lines:
            description = lines.read(4096)
    except OSError:
        return False
    return "AuthenticAMD" in description and torch.backends.cpu.get_cpu_capability() == "AVX512"


ONEDNN_IS_FASTER = _mkl_leaves_avx512_unused()


def matmul(left: Tensor, right: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.matmul`. Setting `torch.backends.mkldnn.enabled` to false leaves every product to it."""
    if not _suits_onednn(left, right):
        return torch.matmul(left, right, out=out)
    if right.dim() == 2:
        product = _onednn(left, right)
        return product if out is None else out.copy_(product)
    out = left.new_empty(*left.shape[:-1], right.shape[-1]) if out is None else out
    for own_left, own_right, own_out in zip(left, right, out, strict=True):
        matmul(own_left, own_right, out=own_out)
    return out


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    if not ONEDNN_IS_FASTER or min(left.dim(), right.dim()) < 2 or right.shape[:-2] not in ((), left.shape[:-2]):
        return False
    rows = math.prod(left.shape[right.dim() - 2 : -1])
    return (
        rows >= 16  # it repacks the right matrix at each call
        and rows * right.shape[-2] * right.shape[-1] >= _LEAST_WORK
        and left.shape[-1] == right.shape[-2]
        and all(t.device.type == "cpu" and t.dtype == torch.float32 for t in (left, right))
        and not (torch.is_grad_enabled() and (left.requires_grad or right.requires_grad))  # it has no derivative
        and not torch.is_autocast_enabled("cpu")
        and bool(torch.backends.mkldnn.enabled)
    )


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    if not right.T.is_contiguous():
        right = right.contiguous()  # it has fast kernels for these two layouts only
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "").detach()  # or it is a view
