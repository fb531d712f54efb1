"""Mamba-3 beside mamba-ssm's, with one rank. Its kernels for more are TileLang, which is not among the peers."""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from benchmarks import peers
from benchmarks.figures import Figure
from benchmarks.gpu.device import Device
from benchmarks.gpu.problem import Problem, step_biases, timed
from benchmarks.gpu.shapes import Shape
from ssm_megatron import ops

PEER = "mamba-ssm"
# It keeps the running angles in bfloat16, and sums their gradients' rounding errors over the whole sequence.
_NOT_COMPARED = ("dangles", "ddt")


def beside_mamba_ssm(device: Device, name: str, case: str, shape: Shape, length: int) -> Iterator[Figure]:
    problem, peer = _problem(device, shape, length), peers.mamba_ssm_3()
    device.retune(peer.modules)

    def theirs(x: Tensor, dt: Tensor, A: Tensor, trapezoid: Tensor, angles: Tensor, **rest: Tensor) -> Any:
        by_head = angles[:, :, None].expand(-1, -1, dt.shape[2], -1)
        keys, biases = (rest["C"], rest["B"]), (rest["C_bias"], rest["B_bias"])
        return peer.siso(*keys, x, (A * dt).mT, dt.mT, trapezoid.mT, *biases, by_head, rest["D"], rest["z"])

    calls = {"ours": problem.call(_ours, backend="triton"), PEER: problem.call(theirs)}
    device.agree(name, calls["ours"], lambda: {k: t for k, t in calls[PEER]().items() if k not in _NOT_COMPARED})
    error = problem.check_alone(device, name, _ours)
    point: dict[str, Any] = {"x": length, "series": shape.name}
    yield timed(name, case, device.times(calls), error, PEER, target=(">=", 1), **point)
    own, other = (device.peak_bytes(call) / 2**20 for call in calls.values())
    yield Figure(f"{name}, peak memory", case, "MiB", own, PEER, other, "ours/theirs", **point)


def _ours(trapezoid: Tensor, angles: Tensor, **others: Any) -> Any:
    """With the two activations that the peer's kernels apply."""
    return ops.mamba3(trapezoid=trapezoid.float().sigmoid(), angles=math.pi * angles.float().tanh(), **others)


def _problem(device: Device, shape: Shape, length: int) -> Problem:
    settings = shape.layers[0]
    heads = settings.sizes(shape.hidden_size)[1]
    x, z, direction = (device.randn(1, length, heads, settings.head_dim) for _ in range(3))
    tokens = {name: device.randn(1, length, settings.groups, settings.state_size) for name in "BC"}
    tokens |= {
        "x": x,
        "z": z,
        "trapezoid": device.randn(1, length, heads),
        "A": -device.uniform(0, 1, 1, length, heads),
    }
    tokens["dt"] = step_biases(device, heads).exp() * device.uniform(0.5, 1.5, 1, length, heads)
    tokens["angles"] = device.randn(1, length, settings.angles)
    shared = {name: device.uniform(0.5, 1.5, heads, settings.state_size) for name in ("B_bias", "C_bias")}
    return Problem(tokens, shared | {"D": device.uniform(0.5, 1.5, heads)}, direction)
