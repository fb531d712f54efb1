"""The causal convolution, beside a plain copy and flash-linear-attention's."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from benchmarks import peers
from benchmarks.figures import Figure
from benchmarks.gpu.device import Device
from benchmarks.gpu.problem import Problem, timed
from benchmarks.gpu.shapes import Shape
from ssm_megatron import ops
from ssm_megatron.mixers import HyenaConfig

_FLA = "flash-linear-attention"


class Conv(NamedTuple):
    name: str
    channels: int
    filters: int
    taps: int
    bias: bool = False
    activation: str | None = None


def first_conv(shape: Shape) -> Conv:
    """The one behind the first mixer's input projection."""
    settings = shape.layers[0]
    if isinstance(settings, HyenaConfig):
        channels, activation = 3 * shape.hidden_size, None
    else:
        channels, activation = settings.sizes(shape.hidden_size)[0] + 2 * settings.groups * settings.state_size, "silu"
    return Conv(shape.name, channels, channels, settings.conv_width, settings.conv_bias, activation)


def inner_conv(shape: Shape, kind: str) -> Conv:
    """Hyena's short or medium filter."""
    settings = getattr(shape.layers[0], kind)
    return Conv(f"{shape.name}, {settings.taps} taps", shape.hidden_size, settings.groups, settings.taps)


def parameters(device: Device, conv: Conv) -> dict[str, torch.Tensor]:
    weight = device.randn(conv.filters, conv.taps) * conv.taps**-0.5
    return {"weight": weight} | ({"bias": device.randn(conv.channels)} if conv.bias else {})


def beside_copy_and_fla(device: Device, name: str, case: str, conv: Conv, length: int) -> Iterator[Figure]:
    x, direction = (device.randn(1, length, conv.channels) for _ in range(2))
    problem = Problem({"x": x}, parameters(device, conv), direction)
    ours = problem.call(ops.causal_conv, activation=conv.activation, backend="triton")
    calls: dict[str, Callable[[], object]] = {"ours": ours}
    if conv.filters == conv.channels:  # theirs has no shared filters
        fla = peers.fla_conv()
        device.retune([fla])
        calls[_FLA] = theirs = problem.call(fla.causal_conv1d, activation=conv.activation)
        error = device.agree(name, ours, theirs)
    else:
        error = problem.check_alone(device, name, ops.causal_conv, activation=conv.activation)

    source = device.randn(device.copy_bytes // x.itemsize)
    target = torch.empty_like(source)
    times = device.times(calls | {"copy": lambda: target.copy_(source)})
    copied = 2 * source.nbytes / times.pop("copy").milliseconds / 1e6
    moved = 5 * x.nbytes / times["ours"].milliseconds / 1e6  # x and y forward; x, dy and dx backward
    point: dict[str, Any] = {"x": length, "series": conv.name}
    rival: dict[str, Any] = {"peer": _FLA, "target": (">=", 1)} if _FLA in times else {}
    yield timed(name, case, times, error, **rival, **point)
    yield Figure(f"{name}, bandwidth", case, "GB/s", moved, "copy", copied, "ours/theirs", (">=", 0.8), **point)
