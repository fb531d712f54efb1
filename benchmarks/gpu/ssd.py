"""SSD beside mamba-ssm's."""

from collections.abc import Iterator
from typing import Any

from benchmarks import peers
from benchmarks.figures import Figure
from benchmarks.gpu.device import Device
from benchmarks.gpu.problem import Problem, step_biases, timed
from benchmarks.gpu.shapes import Shape
from ssm_megatron import ops


def beside_mamba_ssm(device: Device, name: str, case: str, shape: Shape, length: int) -> Iterator[Figure]:
    problem, peer, settings = _problem(device, shape, length), peers.mamba_ssm(), shape.layers[0]
    device.retune(peer.modules.values())
    ours = problem.call(ops.ssd, dt_softplus=True, backend="triton")
    theirs = {
        f"chunk {chunk}": problem.call(peer.mamba_chunk_scan_combined, dt_softplus=True, chunk_size=chunk)
        for chunk in ((64, 128, 256) if length >= 256 else (64,))
        # It indexes its states with 32 bits.
        if problem.direction.numel() // chunk * settings.state_size < 2**31
    }
    error = device.agree(name, ours, *theirs.values())
    point: dict[str, Any] = {"x": length, "series": shape.name}
    yield timed(name, case, device.times({"ours": ours, **theirs}), error, "mamba-ssm", target=(">=", 2), **point)

    peaks = {key: device.peak_bytes(call) / 2**20 for key, call in theirs.items()}
    best, own = min(peaks, key=peaks.__getitem__), device.peak_bytes(ours) / 2**20
    yield Figure(
        f"{name}, peak memory", case, "MiB", own, "mamba-ssm", peaks[best], "ours/theirs", ("<=", 1), best, **point
    )


def _problem(device: Device, shape: Shape, length: int) -> Problem:
    settings = shape.layers[0]
    heads = settings.sizes(shape.hidden_size)[2]
    x, direction = (device.randn(1, length, heads, settings.head_dim) for _ in range(2))
    B, C = (device.randn(1, length, settings.groups, settings.state_size) for _ in range(2))
    shared = {
        "A": -device.uniform(*settings.A_init_range, heads),
        "D": device.uniform(0.5, 1.5, heads),
        "dt_bias": step_biases(device, heads),
    }
    return Problem({"x": x, "dt": device.randn(1, length, heads), "B": B, "C": C}, shared, direction)
