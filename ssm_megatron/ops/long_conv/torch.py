"""The convolution of one document by FFT, or by the caller's own function."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.ops.backends.interface import by_channel

# (inputs [B,C,L], taps [C,L] with the current token's first) to the causal convolution [B,C,L].
Convolve = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class FftOptions:
    convolve: Convolve | None
    dtype: torch.dtype  # of the caller's tokens, which is what its own `convolve` gets
    pads_taps: bool = True  # to the tokens' length, as FlashFFTConv wants them


def convolve_tokens(x: Tensor, taps: Tensor, options: FftOptions) -> Tensor:
    """x [B,L,C] with taps [G,W] shared by neighbouring channels. The result has the taps' type."""
    length, taps = x.shape[1], taps[:, : x.shape[1]]
    if length == 0:
        return x.to(taps.dtype) + taps.sum()
    if options.convolve is not None:
        taps = F.pad(taps, (0, length - taps.shape[1])) if options.pads_taps else taps
        return options.convolve(x.mT.to(options.dtype).contiguous(), by_channel(taps, x.shape[2])).mT.to(taps.dtype)
    size = 1 << (length + taps.shape[1] - 2).bit_length()
    spectrum = torch.fft.rfft(x.mT.to(taps.dtype).unflatten(1, (len(taps), -1)), size)
    return torch.fft.irfft(spectrum * torch.fft.rfft(taps, size)[:, None], size)[..., :length].flatten(1, 2).mT
