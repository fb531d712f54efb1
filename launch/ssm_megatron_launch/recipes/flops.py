"""The arithmetic that training needs and that devices offer. Importing this needs neither pydantic nor Megatron.

A multiply-add is two operations, and the backward pass is twice the forward. Only what the model defines is counted:
a scan as its plain recurrence, and attention without the masked half. Recomputation, the chunked algorithms' extra
products, norms and activations are not.
"""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from ssm_megatron.mixers import AttentionConfig, HyenaConfig, Mamba1Config, Mamba2Config, MlpConfig, MoeConfig
from ssm_megatron.mixers.settings import inner_size
from ssm_megatron.mixers.standard_layers import GATED

# Dense bfloat16 FLOP/s as the makers state them, by words of a device's name. The first match counts.
PEAK_FLOPS = {
    "A100": 312e12,
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H100": 989e12,
    "H200 NVL": 835e12,
    "H200": 989e12,
    "GH200": 989e12,
    "B200": 2250e12,
    "GB200": 2500e12,
    "L40S": 362e12,
    "MI300X": 1307e12,
}


class Model(Protocol):
    """What is read of a recipe's `model` section."""

    @property
    def hidden_size(self) -> int: ...

    @property
    def vocab_size(self) -> int | None: ...

    def layer_settings(self) -> Sequence[Any]: ...


class MultiplyAdds(NamedTuple):
    """Of one layer's forward pass, for one token."""

    projections: float
    mixing: float = 0  # along the sequence: convolutions, scans and attention


def peak_flops(device_name: str) -> float | None:
    words = set(re.findall(r"\w+", device_name))
    return next((peak for name, peak in PEAK_FLOPS.items() if words.issuperset(name.split())), None)


def training_flops(model: Model, sequence_length: int, vocab_size: int | None = None) -> float:
    """For one token, forward and backward. Give `vocab_size` if the model leaves it to the tokenizer."""
    vocab_size = vocab_size or model.vocab_size
    if vocab_size is None:
        raise ValueError("the model has no vocab_size of its own, so give the tokenizer's")
    layers = sum(sum(multiply_adds(layer, model.hidden_size, sequence_length)) for layer in model.layer_settings())
    return 6 * (layers + model.hidden_size * vocab_size)


@functools.singledispatch
def multiply_adds(settings: object, hidden_size: int, length: int) -> MultiplyAdds:
    """A new kind of layer adds itself with `multiply_adds.register`."""
    raise NotImplementedError(f"no count of operations is registered for {type(settings).__name__}")


@multiply_adds.register
def _mamba1(settings: Mamba1Config, hidden_size: int, length: int) -> MultiplyAdds:
    inner, state = inner_size(settings.expand, hidden_size), settings.state_size
    rank = math.ceil(hidden_size / 16) if settings.dt_rank == "auto" else settings.dt_rank
    return MultiplyAdds(inner * (3 * hidden_size + 2 * rank + 2 * state), inner * (settings.conv_width + 2 * state))


@multiply_adds.register
def _mamba2(settings: Mamba2Config, hidden_size: int, length: int) -> MultiplyAdds:
    scanned, mlp, heads = settings.sizes(hidden_size)
    keys = 2 * settings.groups * settings.state_size
    mixing = (scanned + keys) * settings.conv_width + 2 * scanned * settings.state_size  # a write and a read
    return MultiplyAdds(hidden_size * (3 * (scanned + mlp) + keys + heads), mixing)


@multiply_adds.register
def _hyena(settings: HyenaConfig, hidden_size: int, length: int) -> MultiplyAdds:
    (name,), modal = settings.filter_names, settings.modal
    if name == "modal":  # a complex mode takes a complex product, and then the real part of another
        inner: float = modal.truncate or modal.modes * (6 if modal.complex else 2)
    elif name == "implicit":  # a real FFT of twice the length, and its inverse; all rows share the filter's own
        inner = 5 * math.log2(2 * length)
    else:
        inner = getattr(settings, name).taps
    return MultiplyAdds(4 * hidden_size**2, hidden_size * (3 * settings.conv_width + inner))


@multiply_adds.register
def _attention(settings: AttentionConfig, hidden_size: int, length: int) -> MultiplyAdds:
    heads, kv_heads, head_dim = settings.sizes(hidden_size)
    seen = (length + 1) / 2  # keys, on average; fewer if documents are packed
    return MultiplyAdds(2 * hidden_size * (heads + kv_heads) * head_dim, 2 * heads * head_dim * seen)


@multiply_adds.register
def _mlp(settings: MlpConfig, hidden_size: int, length: int) -> MultiplyAdds:
    return MultiplyAdds(_matrices(settings.activation) * hidden_size * (settings.size or 4 * hidden_size))


@multiply_adds.register
def _moe(settings: MoeConfig, hidden_size: int, length: int) -> MultiplyAdds:
    active = settings.top_k * (settings.size or 4 * hidden_size) + (settings.shared_size or 0)
    return MultiplyAdds(hidden_size * (settings.experts + _matrices(settings.activation) * active))


def _matrices(activation: str) -> int:
    return 3 if activation in GATED else 2
