"""Estimates of the kernels' times on an H100, ours and the peers' alike, from their sm_90 code. Nothing is timed."""

import dataclasses
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from benchmarks.figures import Figure, Record
from benchmarks.gpu import cases, conv, shapes
from benchmarks.gpu.cases import Case

if TYPE_CHECKING:
    from benchmarks.estimate.device import Estimating

_RANK = dataclasses.replace(shapes.NEMOTRON, name="16 heads", hidden_size=512, layers=shapes.MAMBA2.layers)


def every_case() -> list[Case]:
    convs = [conv.first_conv(shape) for shape in (shapes.MAMBA2, shapes.NEMOTRON, shapes.EVO2)]
    convs += [conv.inner_conv(shapes.EVO2, kind) for kind in ("short", "medium")]
    scans = [shapes.NEMOTRON, shapes.MAMBA2, _RANK]
    lengths = (2048, 8192, 32768, 131072)
    found = [case for length in lengths for case in cases.at_length(length, scans, convs, shapes.EVO2, shapes.MAMBA1)]
    return [*found, *(cases.mamba3_scan(shapes.MAMBA3, length) for length in (8192, 32768))]


def _figures(case: Case, device: "Estimating") -> Iterator[Figure]:
    for figure in case.measure(device):
        if figure.ours:  # memory is not estimated
            details = {who: list(map(dataclasses.asdict, own)) for who, own in device.launches.items()}
            name = f"{figure.name}, estimated at {device.latency} latency"
            yield dataclasses.replace(figure, name=name, details=details if figure.unit == "ms" else {})


def run(record: Record) -> None:
    os.environ.pop("TRITON_INTERPRET", None)
    from benchmarks.estimate import device, h100, published

    device.pretend_h100()
    devices = [device.Estimating(latency, configurations=int(record.toy)) for latency in h100.LATENCIES]
    chosen = [case for case in every_case() if case.name == "SSD" or "32,768" in case.label]
    if record.toy:
        chosen = [next(case for case in cases.toy() if case.function is conv.beside_copy_and_fla)]
    for case in chosen:
        for own in devices:
            for figure in _figures(case, own):
                record.add(figure)
    for own in devices:
        for figure in published.check(own, record.toy):
            record.add(figure)
