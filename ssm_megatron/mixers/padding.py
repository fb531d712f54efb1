"""A mixer's `mask`, which is [batch, length] in whichever order the tokens come."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ssm_megatron.capture import is_traced, table_cache
from ssm_megatron.parallel.segments import device_table


def checked_mask(mask: Tensor, hidden: Tensor) -> Tensor:
    """As [B,L], for `hidden` [L,B,hidden] or [L,hidden]."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(f"mask must be a bool tensor that is True at real tokens, not {found}")
    is_flat = hidden.dim() == 2
    shape = [hidden.shape[0]] if is_flat else [hidden.shape[1], hidden.shape[0]]
    if list(mask.shape) != shape:
        form = "[tokens]" if is_flat else "[batch, length]"
        advice = "" if is_flat else ". If the input has its batch first, build the mixer with batch_first=True"
        raise ValueError(f"mask must be {form}, here {shape}, not {list(mask.shape)}{advice}")
    return mask[None] if is_flat else mask


def zero_padding(tokens: Tensor, mask: Tensor) -> Tensor:
    """`tokens` [L,B,hidden] with zeros for padding, even where that held NaN."""
    if mask.is_cpu and not tokens.is_cpu and not is_traced():
        mask = _uploaded(mask.numpy().tobytes(), mask.shape, tokens.device)
    return torch.where(mask.to(tokens.device).T[..., None], tokens, 0)


@table_cache(8)
def _uploaded(values: bytes, shape: Sequence[int], device: torch.device) -> Tensor:
    """A model's layers share it, and a CUDA graph could capture no upload."""
    return device_table(np.frombuffer(values, np.bool_).reshape(shape).copy(), device, torch.bool)
