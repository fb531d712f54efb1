"""Estimates of the kernels' times on an H100, ours and the peers' alike, from their sm_90 code. Nothing is timed."""

import dataclasses
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from benchmarks.figures import Figure, Record
from benchmarks.gpu import cases, conv, delta, mamba3, shapes
from benchmarks.gpu.cases import Case
from ssm_megatron.mixers import GatedDeltaConfig

if TYPE_CHECKING:
    from benchmarks.estimate.device import Estimating

_RANK = dataclasses.replace(shapes.NEMOTRON, name="16 heads", hidden_size=512, layers=shapes.MAMBA2.layers)
_DELTA_RANK = dataclasses.replace(
    shapes.QWEN3_NEXT, name="4 heads", layers=(GatedDeltaConfig(key_heads=2, value_heads=4),)
)


def every_case() -> list[Case]:
    convs = [conv.first_conv(shape) for shape in (shapes.MAMBA2, shapes.NEMOTRON, shapes.EVO2)]
    convs += [conv.inner_conv(shapes.EVO2, kind) for kind in ("short", "medium")]
    scans = [shapes.NEMOTRON, shapes.MAMBA2, _RANK]
    lengths = (2048, 8192, 32768, 131072)
    found = [case for length in lengths for case in cases.at_length(length, scans, convs, shapes.EVO2, shapes.MAMBA1)]
    found += [cases.mamba3_scan(shapes.MAMBA3, length) for length in (8192, 32768)]
    rules = [(shapes.QWEN3_NEXT, 2048), (shapes.QWEN3_NEXT, 8192)]
    rules += [(shape, 32768) for shape in (shapes.QWEN3_NEXT, _DELTA_RANK, shapes.KIMI_LINEAR)]
    return [*found, *(cases.delta_rule(*pair) for pair in rules)]


def _figures(case: Case, device: "Estimating") -> Iterator[Figure]:
    for figure in case.measure(device):
        if figure.ours:  # memory is not estimated
            details = {who: list(map(dataclasses.asdict, own)) for who, own in device.launches.items()}
            name = f"{figure.name}, estimated at {device.latency} latency"
            yield dataclasses.replace(figure, name=name, details=details if figure.unit == "ms" else {})


def _counts(case: Case, device: "Estimating") -> Iterator[Figure]:
    """Of the latest calls, torch's operators included."""
    for peer in device.launches.keys() & {delta.PEER, mamba3.PEER}:
        both = device.launches["ours"], device.launches[peer]
        ours, theirs = (sum(launch.facts.get("bytes", 0) for launch in own) / 1e6 for own in both)
        yield Figure(f"{case.name}, bytes", case.label, "MB", ours, peer, theirs)
        yield Figure(f"{case.name}, launches", case.label, "", len(both[0]), peer, len(both[1]))


def run(record: Record) -> None:
    os.environ.pop("TRITON_INTERPRET", None)
    from benchmarks.estimate import device, h100, published

    device.pretend_h100()
    devices = [device.Estimating(latency, configurations=int(record.toy)) for latency in h100.LATENCIES]
    chosen = [case for case in every_case() if case.name in ("SSD", "Delta rule") or "32,768" in case.label]
    if record.toy:
        chosen = [next(case for case in cases.toy() if case.function is conv.beside_copy_and_fla)]
    for case in chosen:
        for own in devices:
            for figure in _figures(case, own):
                record.add(figure)
        if case.function in (delta.beside_fla, mamba3.beside_mamba_ssm):
            for figure in _counts(case, devices[0]):
                record.add(figure)
    for own in devices:
        for figure in published.check(own, record.toy):
            record.add(figure)
