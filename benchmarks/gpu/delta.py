"""The delta rule beside flash-linear-attention's. Both normalise q and k, as the layers do."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks import peers
from benchmarks.figures import Figure
from benchmarks.gpu.device import Call, Device
from benchmarks.gpu.problem import Operator, Problem, timed
from benchmarks.gpu.shapes import Shape
from ssm_megatron import ops

PEER = "flash-linear-attention"


def beside_fla(device: Device, name: str, case: str, shape: Shape, length: int) -> Iterator[Figure]:
    inputs, peer, by_channel = tokens(device, shape, 1, length), peers.fla_delta(), shape.layers[0].decay == "channel"
    problem = Problem(inputs, {}, device.randn(*inputs["v"].shape))
    device.retune(peer.modules)

    def theirs(log_decay: Tensor, **others: Tensor) -> Any:
        return (peer.by_channel if by_channel else peer.gated)(**others, g=log_decay, use_qk_l2norm_in_kernel=True)

    def ours(**given: Any) -> Any:
        return ops.delta_rule(**given, normalize_qk=True, backend="triton")

    point: dict[str, Any] = {"x": length, "series": shape.name}
    if peer.refuses_backward and not by_channel:
        calls = {"ours": _forward(problem, ours), PEER: _forward(problem, theirs)}
        error = device.agree(name, *calls.values())
        yield timed(f"{name}, forward", case, device.times(calls), error, PEER, **point)
        error = problem.check_alone(device, name, ops.delta_rule, normalize_qk=True)
        note = f"on Hopper, {PEER} refuses its backward before Triton 3.7.1"
        yield timed(name, case, device.times({"ours": problem.call(ours)}), error, note=note, **point)
        return

    calls = {"ours": problem.call(ours), PEER: problem.call(theirs)}
    error = device.agree(name, *calls.values())
    yield timed(name, case, device.times(calls), error, PEER, target=None if by_channel else (">=", 1.5), **point)
    own, other = (device.peak_bytes(call) / 2**20 for call in calls.values())
    yield Figure(f"{name}, peak memory", case, "MiB", own, PEER, other, "ours/theirs", **point)


def tokens(device: Device, shape: Shape, *leading: int) -> dict[str, Any]:
    """Decay is slow, so that no history could be dropped unnoticed."""
    settings = shape.layers[0]
    heads, channels = (*leading, settings.heads), [settings.key_head_dim] * (settings.decay == "channel")
    found = {name: device.randn(*leading, settings.key_heads, settings.key_head_dim) for name in "qk"}
    found |= {"v": device.randn(*heads, settings.value_head_dim), "beta": device.randn(*heads).sigmoid()}
    return found | {"log_decay": device.uniform(-0.02, 0, *heads, *channels)}


def _forward(problem: Problem, operator: Operator) -> Call:
    return torch.no_grad()(lambda: {"y": operator(**problem.tokens)[0]})
