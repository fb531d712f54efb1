"""SSD beside mamba-ssm's, in bfloat16, with a head size of 64 and a state size of 128."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks import peers
from benchmarks.figures import Figure, Record
from benchmarks.measure import check_agreement
from benchmarks.peers import interpreter as peers_interpreter
from benchmarks.quick_interpreter import quicken
from benchmarks.traffic.meter import Launch, metered
from ssm_megatron import ops
from ssm_megatron.ops.backends.triton import platform
from ssm_megatron.ops.ssd.triton import tiles

Scan = Callable[..., Tensor]
_PASSES = ("forward", "backward")
BYTE_TARGETS, LAUNCH_TARGETS = {"forward": 2.5, "backward": 4}, {"forward": 3, "backward": 6}
_H100_MULTIPROCESSORS = 132


class Counted(NamedTuple):
    results: dict[str, Tensor]
    launches: dict[str, list[Launch]]
    minimum: dict[str, int]  # the bytes of each pass's inputs and outputs
    peak: int

    def ratio(self, direction: str) -> float:
        return sum(launch.moved for launch in self.launches[direction]) / self.minimum[direction]


def ours(chunk_size: int | None = None, **inputs: Tensor) -> Tensor:
    return ops.ssd(**inputs, dt_softplus=True, chunk_size=chunk_size, backend="triton")[0]  # type: ignore[arg-type]


def _theirs(chunk_size: int, **inputs: Tensor) -> Tensor:
    return peers.mamba_ssm().mamba_chunk_scan_combined(**inputs, dt_softplus=True, chunk_size=chunk_size)


def count(scan: Scan, length: int, heads: int = 16, groups: int = 1, device: str = "cpu") -> Counted:
    torch.manual_seed(0)
    shapes = {"x": (heads, 64), "dt": (heads,), "B": (groups, 128), "C": (groups, 128), "dy": (heads, 64)}
    with torch.device(device):
        inputs = {name: torch.randn(1, length, *shape).bfloat16() for name, shape in shapes.items()}
        inputs |= {"A": -torch.rand(heads) - 0.1, "D": torch.randn(heads), "dt_bias": torch.randn(heads) - 4}
    dy, leaves = inputs.pop("dy"), [tensor.requires_grad_() for tensor in inputs.values()]
    if device == "meta":
        with metered():  # the tables that all layers share are uploaded once
            scan(**inputs)
    with metered() as meter:
        y = scan(**inputs)
        forward = meter.take()
        gradients = torch.autograd.grad(y, leaves, dy)
    size = sum(leaf.nbytes for leaf in leaves)
    results = {"y": y} | {f"d_{name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}
    minimum = {"forward": size + y.nbytes, "backward": 2 * size + dy.nbytes}
    return Counted(results, {"forward": forward, "backward": meter.take()}, minimum, meter.peak)


@contextlib.contextmanager
def without_running() -> Iterator[None]:
    """Shows the meter the launches on meta tensors, and has mamba-ssm tile as on an H100."""
    with (
        patch.object(platform, "launches_on", lambda device: True),
        patch.object(peers_interpreter.PROPERTIES, "multi_processor_count", _H100_MULTIPROCESSORS),
    ):
        yield


def run(record: Record) -> None:
    peers.mamba_ssm()
    quicken()
    length, heads, their_chunks = (64, 2, [64]) if record.toy else (512, 16, [128, 256, 512])
    peer = {size: count(partial(_theirs, size), length, heads) for size in their_chunks}
    with patch.object(tiles, "ssd_splits", lambda spans, members: 1):  # as for a long sequence
        short = count(ours, length, heads)
    for size, theirs in peer.items():
        check_agreement(f"SSD beside chunk {size}", short.results, theirs.results, torch.bfloat16)
    _bytes(record, f"{length} tokens", short, peer)

    # A short sequence is one chunk, which flatters it. Several chunks cost the same for each token at any length.
    for size in (128,) if record.toy else (1024, 512):
        with patch.object(tiles, "ssd_splits", lambda spans, members: 1):
            _bytes(record, f"chunks of {size}", count(partial(ours, size), 2 * size, heads), peer)
    with without_running():
        _at_full_size(record)


def _bytes(record: Record, case: str, counted: Counted, peer: dict[int, Counted]) -> None:
    for direction in _PASSES:
        size = min(peer, key=lambda size: peer[size].ratio(direction))
        ratio, name = counted.ratio(direction), f"{direction}, {case}"
        details = {"launches": [(launch.name, launch.moved) for launch in counted.launches[direction]]}
        record.add(
            Figure("SSD bytes", name, "x minimum", ratio, target=("<=", BYTE_TARGETS[direction]), details=details)
        )
        theirs, note = peer[size].ratio(direction), f"its best chunk is {size}"
        record.add(Figure("SSD bytes beside the peer", name, "x minimum", ratio, "mamba-ssm", theirs, note=note))


def _at_full_size(record: Record) -> None:
    rank, peer = count(ours, 32768, device="meta"), count(partial(_theirs, 256), 32768, device="meta")
    for direction in _PASSES:
        notes = []
        for name, counted in (("ours", rank), ("mamba-ssm", peer)):
            kernels = sum(launch.programs is not None for launch in counted.launches[direction])
            notes.append(f"{name}: {kernels} kernels + {len(counted.launches[direction]) - kernels} of torch's")
        launches, most = rank.launches[direction], LAUNCH_TARGETS[direction]
        record.add(Figure("SSD launches", direction, "", len(launches), target=("<=", most), note="; ".join(notes)))
        fewest = min(launch.programs for launch in launches if launch.programs is not None)
        record.add(Figure("SSD programs, fewest", f"{direction}, 16 heads, 32K tokens", "", fewest, target=(">=", 256)))

    for model, heads, groups in (("Mamba-2 2.7B", 80, 1), ("Nemotron-H 8B", 128, 8)):
        for length in (2048,) if record.toy else (2048, 8192, 32768, 131072):
            peak = partial(count, length=length, heads=heads, groups=groups, device="meta")
            theirs = {size: peak(partial(_theirs, size)).peak / 2**20 for size in (64, 128, 256, 512)}
            size, mine = min(theirs, key=theirs.__getitem__), peak(ours).peak / 2**20
            case = f"{model}, {length:,} tokens"
            note = f"its best chunk is {size}"
            record.add(
                Figure(
                    "SSD peak memory",
                    case,
                    "MiB",
                    mine,
                    "mamba-ssm",
                    theirs[size],
                    target=(">=", 1),
                    note=note,
                    x=length,
                    series=model,
                )
            )
