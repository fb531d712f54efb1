"""Every case, the most important first, since the time may run out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks.figures import Figure
from benchmarks.gpu import conv, decode, delta, mamba3, modal, selective, shapes, ssd, training
from benchmarks.gpu.device import Device
from benchmarks.gpu.shapes import EVO2, KIMI_LINEAR, MAMBA1, MAMBA2, NEMOTRON, QWEN3_NEXT, Shape

K = 1024


@dataclass(frozen=True)
class Case:
    name: str
    label: str
    function: Callable[..., Iterator[Figure]]
    arguments: tuple[Any, ...]
    ends_process: bool = False  # Megatron keeps its model in global buffers and hooks

    def measure(self, device: Device) -> Iterator[Figure]:
        return self.function(device, self.name, self.label, *self.arguments)

    def not_measured(self, reason: str) -> Figure:
        return Figure(self.name, self.label, note=reason)


def real() -> list[Case]:
    convs = [conv.first_conv(shape) for shape in (MAMBA2, NEMOTRON, EVO2)]

    def operators(length: int) -> list[Case]:
        return [*at_length(length, [MAMBA2, NEMOTRON], convs, EVO2, MAMBA1), delta_rule(QWEN3_NEXT, length)]

    return [
        *operators(32 * K),
        *_decode_steps(64, [MAMBA2, MAMBA1], EVO2, QWEN3_NEXT),
        *operators(8 * K),
        _step(MAMBA2, 8 * K, 8),
        *operators(2 * K),
        *operators(128 * K),
        *_decode_steps(1, [MAMBA2, MAMBA1], EVO2, QWEN3_NEXT),
        *(_conv(conv.inner_conv(EVO2, kind), 32 * K) for kind in ("short", "medium")),
        *(mamba3_scan(shapes.MAMBA3, length) for length in (32 * K, 8 * K)),
        _step(EVO2, 8 * K, 8),
        _step(NEMOTRON, 8 * K, 8),
        delta_rule(KIMI_LINEAR, 32 * K),
    ]


def toy() -> list[Case]:
    mamba1, mamba2, hybrid = shapes.TOY_MAMBA1, shapes.TOY_MAMBA2, shapes.TOY_HYBRID
    convs = [conv.first_conv(mamba2), conv.first_conv(hybrid), conv.inner_conv(hybrid, "medium")]
    return [
        mamba3_scan(shapes.TOY_MAMBA3, 8),
        *at_length(8, [mamba2], convs, hybrid, mamba1),
        Case("Selective scan", "beside plain torch", selective.beside_mamba_ssm, (mamba1, 8, True)),
        delta_rule(shapes.TOY_DELTA, 8),
        *_decode_steps(1, [mamba2, mamba1], hybrid, shapes.TOY_DELTA),
        _step(shapes.TOY_RECIPE, 16, 1),
    ]


def _label(name: str, length: int) -> str:
    return f"{name}, {length:,} tokens"


def at_length(length: int, mamba2: list[Shape], convs: list[conv.Conv], hyena: Shape, mamba1: Shape) -> list[Case]:
    return [
        *(Case("SSD", _label(shape.name, length), ssd.beside_mamba_ssm, (shape, length)) for shape in mamba2),
        *(_conv(settings, length) for settings in convs),
        Case("Modal convolution", _label(hyena.name, length), modal.beside_fft, (hyena, length)),
        Case("Selective scan", _label(mamba1.name, length), selective.beside_mamba_ssm, (mamba1, length)),
    ]


def delta_rule(shape: Shape, length: int) -> Case:
    return Case("Delta rule", _label(shape.name, length), delta.beside_fla, (shape, length))


def _conv(settings: conv.Conv, length: int) -> Case:
    return Case("Causal convolution", _label(settings.name, length), conv.beside_copy_and_fla, (settings, length))


def _decode_steps(batch: int, mambas: list[Shape], hyena: Shape, rule: Shape) -> list[Case]:
    steps = [
        *(("scan_update", decode.scan_step, shape) for shape in mambas),
        ("conv_update", decode.conv_step, mambas[0]),
        ("modal_update", decode.modal_step, hyena),
        ("delta_rule_update", decode.delta_step, rule),
    ]
    return [Case(name, f"{own.name}, batch {batch}", decode.measure, (build, own, batch)) for name, build, own in steps]


def mamba3_scan(shape: Shape, length: int) -> Case:
    return Case("Mamba-3", _label(shape.name, length), mamba3.beside_mamba_ssm, (shape, length))


def _step(shape: Shape, length: int, rows: int) -> Case:
    label = f"{shape.name}, {rows} x {length:,} tokens"
    return Case("Training step", label, training.with_trainer, (shape, length, rows), ends_process=True)
