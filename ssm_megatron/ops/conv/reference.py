"""The definition, one token at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.ops.backends.interface import by_channel, compute_dtype
from ssm_megatron.ops.conv.interface import Conv, ConvInputs, recomputed
from ssm_megatron.parallel.segments import Segments


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Conv, Tensor, Tensor, Tensor | None]:
    return recomputed(_token_by_token), x, weight, bias


def _token_by_token(inputs: ConvInputs, silu: bool, segments: Segments) -> Tensor:
    x, weight, bias, entering = inputs
    dtype = compute_dtype(x, weight, bias, entering)
    weight = by_channel(weight, x.shape[2])
    channels, taps = weight.shape
    if entering is None:
        entering = x.new_zeros(len(segments), taps - 1, channels)
    tokens, weight, entering = x.to(dtype), weight.to(dtype), entering.to(dtype)
    bias = weight.new_zeros(channels) if bias is None else bias.to(dtype)

    # These empty sums keep every argument in the graph when there is no token.
    y = torch.zeros_like(tokens) + sum(t[:0].sum() for t in (tokens, weight, bias, entering))
    for window, (row, start, end) in zip(entering, segments.spans, strict=True):
        for token in range(start, end):
            window = torch.cat([window, tokens[row, token, None]])
            output = (window * weight.T).sum(0) + bias
            y[row, token] = F.silu(output) if silu else output
            window = window[1:]
    return y.to(x.dtype)
