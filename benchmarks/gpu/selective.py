"""Mamba-1's scan, beside mamba-ssm's where its CUDA extension is installed."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from benchmarks import peers
from benchmarks.figures import Figure
from benchmarks.gpu.device import Call, Device
from benchmarks.gpu.problem import Operator, Problem, step_biases, timed
from benchmarks.gpu.shapes import Shape
from ssm_megatron import ops
from ssm_megatron.mixers.settings import inner_size


def parameters(device: Device, shape: Shape) -> dict[str, Tensor]:
    settings = shape.layers[0]
    channels = inner_size(settings.expand, shape.hidden_size)
    return {
        "A": -device.uniform(1, settings.state_size, channels, settings.state_size),
        "D": device.uniform(0.5, 1.5, channels),
        "dt_bias": step_biases(device, channels),
    }


def beside_mamba_ssm(
    device: Device, name: str, case: str, shape: Shape, length: int, in_torch: bool = False
) -> Iterator[Figure]:
    """With `in_torch`, their plain version stands in for the extension, so that a rehearsal reaches those lines."""
    shared, peer = parameters(device, shape), peers.mamba_ssm()
    channels, state = shared["A"].shape
    sizes = {"x": channels, "dt": channels, "z": channels, "B": state, "C": state}
    tokens = {key: device.randn(1, length, size) for key, size in sizes.items()}
    problem = Problem(tokens, shared, device.randn(1, length, channels))
    ours = problem.call(ops.selective_scan, dt_softplus=True, backend="triton")
    point: dict[str, Any] = {"x": length, "series": shape.name}
    if (scan := peer.selective_scan_ref if in_torch else peer.selective_scan_fn) is None:
        error = problem.check_alone(device, name, ops.selective_scan, dt_softplus=True)
        note = "mamba-ssm's needs its CUDA extension, selective_scan_cuda, which is not installed"
        yield timed(name, case, device.times({"ours": ours}), error, note=note, **point)
        return
    theirs = _channels_first(problem, scan)
    error = device.agree(name, ours, theirs)
    yield timed(name, case, device.times({"ours": ours, "mamba-ssm": theirs}), error, "mamba-ssm", **point)


def _channels_first(problem: Problem, scan: Operator) -> Call:
    """Their layout is [B,C,L]. The copies are made here, outside the timing."""

    def transposed(tensor: Tensor) -> Tensor:
        return tensor.mT.contiguous()

    def operator(x: Tensor, dt: Tensor, dt_bias: Tensor, **rest: Any) -> torch.Tensor:
        return scan(x, dt, delta_bias=dt_bias, delta_softplus=True, **rest)

    tokens = {key: transposed(tensor) for key, tensor in problem.tokens.items()}
    call = Problem(tokens, problem.shared, transposed(problem.direction)).call(operator)

    def in_our_layout() -> Mapping[str, Tensor]:
        return {key: tensor.mT if tensor.dim() == 3 else tensor for key, tensor in call().items()}

    return in_our_layout
