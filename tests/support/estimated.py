"""Estimates small kernels whose costs are known by construction, and prints the results as JSON.

Run as `python -m support.estimated` with TRITON_INTERPRET unset.
"""

import dataclasses
import json
from unittest.mock import patch

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from benchmarks.compiled.offline import OfflineDriver
from benchmarks.estimate import h100, launches, tracing

LENGTHS = [40, 8, 8, 0] * 33  # rows, for each program of `ragged`
SCATTERS = [(7, 2**33 + 5), (-1000, 12345), (48, -(2**35))]


@triton.jit
def ragged(x, y, lengths):
    program, columns = tl.program_id(0), tl.arange(0, 128)
    total = tl.zeros((128,), tl.float32)
    for row in range(tl.load(lengths + program)):
        total += tl.load(x + (program * 64 + row) * 128 + columns, columns < 96, 0)
    tl.store(y + program * 128 + columns, total)


@triton.jit(do_not_specialize=["small", "large"])
def scatter(y, small, large):
    thread, large = tl.arange(0, 128), large.to(tl.int64)
    mixed = tl.abs((thread - 60) * 977 // small) + tl.maximum(thread * small % 13, -3) + ((thread - 9) * small >> 3)
    wide = (large * thread >> 7) + large // (thread + 3) + tl.where(large * thread > 2**34, 11, thread ^ 21)
    tl.store(y + ((mixed + wide) & 0xFFFFF) * 8, 1.0)


@triton.jit
def product(a, b, c, steps, STAGES: tl.constexpr):
    rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for step in tl.range(steps, num_stages=STAGES):
        tile = step * 4096 + rows * 64 + columns
        total = tl.dot(tl.load(a + tile), tl.load(b + tile), total)
    tl.store(c + rows * 64 + columns, total)


@triton.jit
def chase(following):
    place = tl.load(following)
    while place != 0:
        place = tl.load(following + place)
    tl.store(following, place)


@triton.jit
def copy(x, y, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + places, tl.load(x + places))


@triton.jit
def until_small(x):
    value = tl.load(x)
    while value > 1:
        value = value * value - 7
    tl.store(x, value)


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def estimated(call):
    return {name: list(map(dataclasses.asdict, launches.estimate(call, name))) for name in h100.LATENCIES}


def scattered(small, large):
    with patch.object(h100, "by_code", wraps=h100.by_code) as by_code:
        launches.estimate(lambda: scatter[(1,)](meta(2**23), small, large), "low")
    (path,) = by_code.call_args.args[1]
    return sorted(sector % 2**20 for sector in path.touched["w"])


def products(programs, steps, stages):
    a, b = (meta(steps, 64, 64, dtype=torch.bfloat16) for _ in range(2))
    return estimated(lambda: product[(programs,)](a, b, meta(64, 64), steps, stages, num_stages=1))


def tuned():
    configs = [triton.Config({"BLOCK": block}, 1, pre_hook=lambda named: named["y"].zero_()) for block in (1, 1024)]
    kernel, size = triton.autotune(configs, [])(copy), 2**28
    return estimated(lambda: kernel[lambda named: (size // named["BLOCK"],)](meta(size), meta(size)))


def refusal():
    try:
        estimated(lambda: until_small[(1,)](meta(1)))
    except tracing.Untraceable as error:
        return str(error)


if __name__ == "__main__":
    triton.runtime.driver.set_active(OfflineDriver(GPUTarget("cuda", 90, 32)))
    table, count = torch.tensor(LENGTHS, dtype=torch.int32), len(LENGTHS)
    ring = (torch.arange(100 * 32, dtype=torch.int32) + 32) % (100 * 32)  # of 100 cache lines
    found = {
        "chase": estimated(lambda: chase[(1,)](ring.to("meta"))),
        "ragged": estimated(lambda: ragged[(count,)](meta(count, 64, 128), meta(count, 128), table.to("meta"))),
        "scattered": [scattered(*pair) for pair in SCATTERS],
        "waiting": products(1, 101, 1),
        "pipelined": products(1, 101, 4),
        "crowded": products(132 * 8, 101, 1),
        "tuned": tuned(),
        "refusal": refusal(),
    }
    print(json.dumps(found))
