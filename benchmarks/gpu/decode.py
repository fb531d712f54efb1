"""The decode steps, launched one by one and replayed from a CUDA graph."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks import peers
from benchmarks.figures import Figure
from benchmarks.gpu import conv, delta, modal, selective
from benchmarks.gpu.device import Call, Device, Time
from benchmarks.gpu.problem import step_biases, timed
from benchmarks.gpu.shapes import Shape
from ssm_megatron import ops
from ssm_megatron.mixers import Mamba1Config

Step = Callable[[Tensor], Tensor]  # advances a state, and returns y


class Steps(NamedTuple):
    state: Tensor
    ours: Step
    theirs: Step
    peer: str = ""  # if there is none, `theirs` is the torch backend's and only checks ours
    note: str = ""
    their_layout: Callable[[Tensor], Tensor] = lambda states: states  # a view that is its own inverse


def conv_step(device: Device, shape: Shape, batch: int) -> Steps:
    settings, fla = conv.first_conv(shape), peers.fla_conv()
    device.retune([fla])
    x, shared = device.randn(batch, 1, settings.channels), conv.parameters(device, settings)
    weight, bias, activation = shared["weight"], shared.get("bias"), settings.activation
    return Steps(
        device.randn(batch, settings.taps, settings.channels),  # theirs keeps one input more than it needs
        lambda state: ops.conv_update(state, x, weight, bias, activation=activation, backend="triton"),
        lambda state: fla.causal_conv1d_update(x, state, weight=weight, bias=bias, activation=activation)[0],
        "flash-linear-attention",
        "mamba-ssm's is the CUDA extension causal-conv1d",
        lambda states: states.mT,
    )


def scan_step(device: Device, shape: Shape, batch: int) -> Steps:
    settings, size, z = shape.layers[0], shape.layers[0].state_size, None
    if isinstance(settings, Mamba1Config):
        A, D, dt_bias = (tensor[None] for tensor in selective.parameters(device, shape).values())
        x, dt, z = (device.randn(batch, *D.shape) for _ in range(3))
        groups, wide = 1, (dt, A, D, dt_bias)
    else:
        groups, heads, width = settings.groups, settings.sizes(shape.hidden_size)[2], settings.head_dim
        A, D = -device.uniform(*settings.A_init_range, heads), device.uniform(0.5, 1.5, heads)
        x, dt, dt_bias = device.randn(batch, heads, width), device.randn(batch, heads), step_biases(device, heads)
        # Strides of zero select their path for one decay to a head.
        by_channel = [tensor[..., None].expand(*tensor.shape, width) for tensor in (dt, A, D, dt_bias)]
        wide = (by_channel[0], by_channel[1][..., None].expand(-1, -1, size), by_channel[2], by_channel[3])
    B, C = (device.randn(batch, groups, size) for _ in range(2))
    update = peers.mamba_ssm().selective_state_update
    return Steps(
        device.randn(*x.shape, size, dtype=torch.float32),
        partial(
            ops.scan_update, x=x, dt=dt, A=A, B=B, C=C, D=D, z=z, dt_bias=dt_bias, dt_softplus=True, backend="triton"
        ),
        partial(update, x=x, dt=wide[0], A=wide[1], B=B, C=C, D=wide[2], z=z, dt_bias=wide[3], dt_softplus=True),
        "mamba-ssm",
    )


def modal_step(device: Device, shape: Shape, batch: int) -> Steps:
    settings, channels = shape.layers[0].modal, shape.hidden_size
    shared, x = modal.parameters(device, settings, channels), device.randn(batch, channels)
    step = partial(ops.modal_update, x=x, log_poles=shared["log_poles"], residues=shared["residues"], D=shared["D"])
    state = device.randn(batch, channels, settings.modes, dtype=torch.float32)
    return Steps(state, partial(step, backend="triton"), partial(step, backend="torch"), note="mamba-ssm has none")


def delta_step(device: Device, shape: Shape, batch: int) -> Steps:
    tokens, step = delta.tokens(device, shape, batch), peers.fla_delta().step
    with_length = {"g" if name == "log_decay" else name: tensor[:, None] for name, tensor in tokens.items()}

    def theirs(state: Tensor) -> Tensor:
        y, leaving = step(**with_length, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True)
        state.copy_(leaving)
        return y[:, 0]

    heads, values = tokens["v"].shape[1:]
    return Steps(
        device.randn(batch, heads, tokens["k"].shape[-1], values, dtype=torch.float32),
        partial(ops.delta_rule_update, **tokens, normalize_qk=True, backend="triton"),
        theirs,
        delta.PEER,
        "theirs makes a new state, which is then copied into the cache",
    )


def measure(
    device: Device, name: str, case: str, build: Callable[[Device, Shape, int], Steps], shape: Shape, batch: int
) -> Iterator[Figure]:
    """One launch is too short to time, so each call steps a state for every layer, as a model does."""
    steps, layers = build(device, shape, batch), shape.depth
    ours, theirs = _Layers(steps.ours, steps.state, layers), _Layers(steps.theirs, steps.state, layers, steps)
    for mode in ("launched", "in a graph"):
        own, other = (device.captured(side.step) if mode == "in a graph" else side.step for side in (ours, theirs))
        error = device.agree(name, ours.afresh(own), theirs.afresh(other))
        times = device.times({"ours": own} | ({steps.peer: other} if steps.peer else {}))
        each = {key: Time(*(value / layers for value in time)) for key, time in times.items()}
        yield timed(name, f"{case}, {mode}", each, error, steps.peer, note=steps.note)


class _Layers:
    def __init__(self, step: Step, first: Tensor, count: int, theirs: Steps | None = None) -> None:
        view = theirs.their_layout if theirs else lambda states: states
        states = view(first.expand(count, *first.shape)).clone(memory_format=torch.contiguous_format)
        self._step, self._first, self._each, self._as_ours = step, first, states.unbind(), view(states)

    def step(self) -> Mapping[str, Tensor]:
        outputs = [self._step(state) for state in self._each]
        return {"y": outputs[-1], "state": self._as_ours[-1]}

    def afresh(self, call: Call) -> Call:
        def from_first_state() -> Mapping[str, Tensor]:
            self._as_ours.copy_(self._first)
            return call()

        return from_first_state
