"""Holds the estimate against timings of mamba-ssm's SSD that others have published. All have heads of 64, state 128."""

from collections.abc import Iterator

import torch

from benchmarks import peers
from benchmarks.estimate.device import Estimating
from benchmarks.figures import Figure

# vLLM's pull request 27299: tokens a second through its copy of the forward kernels, on an H100, with 128 heads.
_FORWARD = {8192: 12.62e6, 16384: 12.92e6, 32768: 11.80e6, 131072: 10.70e6}
# cudnn-frontend's mamba2_20261125.csv, for 4 x 8,192 tokens, 64 heads and 8 groups. Only the ratio carries to an H100.
_BACKWARD_OVER_FORWARD = 3.162 / 0.856
_CHUNK = 256  # mamba-ssm's default


def check(device: Estimating, toy: bool) -> Iterator[Figure]:
    name = f"Published time, estimated at {device.latency} latency"
    for length, rate in list(_FORWARD.items())[: 1 if toy else None]:
        case, own = f"mamba-ssm's forward, {length:,} tokens", _milliseconds(device, 1, length, 128, 1, False)
        yield Figure(name, case, "ms", own, "an H100", 1e3 * length / rate, "ours/theirs", x=length, series="forward")
    if not toy:
        forward, both = (_milliseconds(device, 4, 8192, 64, 8, backward) for backward in (False, True))
        name, case = name.replace("time", "ratio"), "mamba-ssm's backward over its forward"
        yield Figure(name, case, "", both / forward - 1, "a GB200", _BACKWARD_OVER_FORWARD, "ours/theirs")


def _milliseconds(device: Estimating, rows: int, length: int, heads: int, groups: int, backward: bool) -> float:
    shapes = {"x": (heads, 64), "dt": (heads,), "B": (groups, 128), "C": (groups, 128)}
    inputs = {name: device.randn(rows, length, *shape) for name, shape in shapes.items()}
    inputs |= {name: device.uniform(0, 1, heads) for name in ("A", "D", "dt_bias")}
    leaves = [tensor.requires_grad_() for tensor in inputs.values()]

    def call() -> None:
        y = peers.mamba_ssm().mamba_chunk_scan_combined(**inputs, dt_softplus=True, chunk_size=_CHUNK)
        if backward:
            torch.autograd.grad(y, leaves, torch.empty_like(y))

    return device.times({"theirs": call})["theirs"].milliseconds
