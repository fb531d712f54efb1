import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.ops.arguments import Shapes
from ssm_megatron.ops.backends import Backend
from ssm_megatron.ops.backends.interface import compute_dtype
from ssm_megatron.ops.compiling import compilable
from ssm_megatron.ops.dispatch import Operator
from ssm_megatron.ops.long_conv.torch import Convolve, FftOptions
from ssm_megatron.ops.sequence import on_device
from ssm_megatron.parallel.boundaries import Boundaries
from ssm_megatron.parallel.context import ContextParallel, without_padding
from ssm_megatron.parallel.segments import Span
from ssm_megatron.parallel.whole_sequence import scatter_sequence, split_channels

LONG_CONV = Operator("long_conv", __package__, ("torch", "npu"))


def _written_out(x: Tensor, taps: Callable[[int, Tensor], Tensor], **others: Any) -> Tensor:
    """The compiler traces a filter's function, and asks it for as many taps as the longest document could need."""
    return taps(max(1, x.shape[1]), torch.arange(x.shape[2], device=x.device))


@compilable(taps=_written_out)
def long_conv(
    x: Tensor,
    taps: Tensor | Callable[[int, Tensor], Tensor],
    *,
    convolve: Convolve | None = None,
    cu_seqlens: Boundaries | None = None,
    mask: Tensor | None = None,
    cp: ContextParallel | None = None,
    backend: str | Backend = "auto",
) -> Tensor:
    """A causal convolution with any filter. It has no finite state, and so returns y alone.

    x [B,L,C]. taps [G,W], shared by neighbouring channels; the first tap meets the current token. Or a function
    from (length, channel indices [c]) to those channels' taps [c,W], so that a rank makes only what it needs.
    Under `cp`, ranks trade their tokens for a share of the channels, and back. `convolve` is as in `modal_conv`.
    It is by FFT on every backend but `npu`, which uses matrix products unless its switch `fft` is on.
    """
    shapes = Shapes("long_conv")
    shapes.check("x", x, "B L C")
    if isinstance(taps, Tensor):
        shapes.check("taps", taps, "G W")
        shapes.check_divides("G", "C")
    placement = shapes.locate(x, cu_seqlens, mask, cp)
    documents = without_padding(placement, mask, x.device).layout.extents

    # Channels that only fill up the last ranks' shares repeat the last real channel's filter.
    share = math.ceil(shapes["C"] / placement.layout.ranks)
    channels = (placement.rank * share + torch.arange(share, device=x.device)).clamp(max=shapes["C"] - 1)
    whole = split_channels(F.pad(x, (0, share * placement.layout.ranks - shapes["C"])), placement)
    longest = max(1, *(document.size for document in documents))
    own = taps[channels // (shapes["C"] // shapes["G"])] if isinstance(taps, Tensor) else taps(longest, channels)
    kernels, options = LONG_CONV.select(backend, x, own), FftOptions(convolve, x.dtype)
    with on_device(x.device):
        y = _each_document(kernels, whole, own.to(compute_dtype(x, own)), documents, options)
    return scatter_sequence(y.to(x.dtype), placement)[..., : shapes["C"]]


def _each_document(kernels: Any, x: Tensor, taps: Tensor, documents: list[Span], options: FftOptions) -> Tensor:
    rows, length = x.shape[:2]
    if documents == [Span(row, 0, length) for row in range(rows)]:
        return kernels.convolve_tokens(x, taps, options)
    edges = [row * length + edge for row, start, end in documents for edge in (start, end)]
    # One split has one backward, where a slice for each document would each fill a whole gradient.
    pieces = x.flatten(0, 1)[None].split([b - a for a, b in zip([0, *edges], [*edges, rows * length], strict=True)], 1)
    outputs = [
        kernels.convolve_tokens(piece, taps, options) if index % 2 else torch.zeros_like(piece, dtype=taps.dtype)
        for index, piece in enumerate(pieces)
    ]
    return torch.cat(outputs, 1).view(x.shape)
