"""Compiles, with no GPU, the kernels that the operators launch on meta tensors, and checks that they fit.

    PYTHONPATH=tests python -m support.ahead_of_time [--tritons ...] [--targets ...] [--scenario ...]

By default it takes every candidate at every shape below, for every target, on the oldest and the newest Triton. A
default candidate must compile and fit. Any other that does not is listed, since the tuner would pass it over.
The smaller scenarios are `candidates` at the published models' shapes, `defaults` at every shape, and `kernels`
once each.
"""

import argparse
import functools
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.compiled.candidates import each_candidate
from benchmarks.compiled.offline import compile_instead_of_launching
from ssm_megatron import ops
from ssm_megatron.ops.backends.triton.platform import ASCEND, MAX_STATE_SIZE
from ssm_megatron.ops.delta.triton.tiles import delta_tiles
from ssm_megatron.ops.norm.interface import NormOptions
from ssm_megatron.ops.norm.triton import gated_rms_norm
from ssm_megatron.ops.ssd.triton import tiles
from support.problems import (
    SEQUENCE_PROBLEMS,
    conv_problem,
    delta_problem,
    mamba3_problem,
    modal_problem,
    norm_problem,
    selective_problem,
    ssd_problem,
)
from support.steps import STEP_PROBLEMS, stepper


class Target(NamedTuple):
    gpu: GPUTarget
    shared_kib: int  # the most that one program may take


TARGETS = {
    "sm_80": Target(GPUTarget("cuda", 80, 32), 163),
    "sm_89": Target(GPUTarget("cuda", 89, 32), 99),
    "sm_90": Target(GPUTarget("cuda", 90, 32), 227),
    "sm_100": Target(GPUTarget("cuda", 100, 32), 227),
    "sm_120": Target(GPUTarget("cuda", 120, 32), 99),
    "gfx942": Target(GPUTarget("hip", "gfx942", 64), 64),
}
CHECKOUT = Path(__file__).parents[2]
TRITONS = {"oldest": CHECKOUT / ".venv-bare/bin/python", "newest": Path(sys.executable)}  # see .ci/run
GPU_ONLY = {"slide_forward", "slide_backward"}  # on Ascend, conv_forward and conv_backward do their work
GPU_ONLY |= {"tabulate_powers", "multiply_modes", "multiply_mode_gradients"}
GPU_ONLY |= {"tabulate_spans", "tabulate_rotations", "walk_states", "walk_ranks", "span_gradients"}  # Mamba-3's
GPU_ONLY |= {"sum_turned_gradients", "gather_token_gradients", "mamba3_step"}

# Small enough to interpret, with a document that is empty and one shorter than a filter.
SMALL = {name: make(documents=[21, 0, 2]) for name, make in SEQUENCE_PROBLEMS.items() if name != "modal-fft"}
SMALL |= {"conv-9": conv_problem(W=9, documents=[21, 0, 2]), "norm": norm_problem()}
SMALL |= {"mamba3": mamba3_problem(1, 3, H=1)}  # its spans are slow to interpret
SMALL |= {"delta-channel": delta_problem(1, 66, H=1, decay="channel", chunk_size=64)}

_TENSOR_MEMORY_COLUMNS, _MOST_THREADS = 512, 1024


def kernels_in_source():
    sources = Path(ops.__file__).parent.rglob("*_kernels.py")
    parts = (part for path in sources for part in path.read_text().split("\n@triton.jit")[1:])
    return {part.split("def ")[1].split("(")[0] for part in parts}


def every_ssd_tile():
    sizes = (16, 32, 64, 128) if ASCEND else (64, 128, MAX_STATE_SIZE)
    return [tiles.ssd_tiles(size, dtype) for size in sizes for dtype in (torch.float32, torch.float16, torch.bfloat16)]


def every_delta_tile():
    sizes = (16, 128) if ASCEND else (64, 128, MAX_STATE_SIZE)
    return [delta_tiles(size, dtype) for size in sizes for dtype in (torch.float32, torch.bfloat16)]


def launch(problem, dtype):
    problem = problem.rounded(dtype)
    leaves = {name: t.to("meta").requires_grad_() for name, t in (problem.tokens | problem.shared).items()}
    result = problem.operator(**leaves, **problem.options, backend="triton")
    y = result[0] if isinstance(result, tuple) else result
    y.backward(torch.empty_like(y))


def step(problem, dtype):
    stepper(problem.rounded(dtype), ("triton", "meta"), [3, -1, 1])[1](0)


def layers(length, states=False):
    """Those of published models, as the mixers call them."""
    scan = ssd_problem(1, length, H=16, P=64, G=1, N=128, states=states)
    del scan.tokens["z"]
    return [
        scan,
        conv_problem(1, length, C=1280, states=states),
        norm_problem((length, 1024), bias=False),
        selective_problem(1, length, C=256, G=1, N=16, states=states),
        modal_problem(1, length, C=256, G=256, N=8 if states else 16, pairs=states, states=states),
        conv_problem(1, length, C=256, G=16, W=128, states=states, extras=states),
    ]


def delta_layers(length, chunk_size=None):
    """The heads of Qwen3-Next and of Kimi Linear."""
    sizes = {"H": 16, "V": 128, "K": 128, "chunk_size": chunk_size}
    return [delta_problem(1, length, G=8, **sizes), delta_problem(1, length, G=16, decay="channel", **sizes)]


def shipped(length=1024):
    for problem in layers(length):
        launch(problem, torch.bfloat16)


def many_lengths():
    shipped()
    for length in range(300, 1300, 20):
        shipped(length + length // 20)


def every_kernel(with_delta=True):
    for problem in (*layers(1024, states=True), conv_problem(C=64, W=9)):
        launch(problem, torch.bfloat16)
    for problem in delta_layers(128, 64) * with_delta:
        launch(problem, torch.bfloat16)
    launch(mamba3_problem(1, 128, H=16, P=64, N=32, F=8), torch.bfloat16)
    step(mamba3_problem(2, 1, H=16, P=64, N=128, F=32), torch.bfloat16)
    step(delta_problem(2, 1, H=16, V=128, G=8, K=128), torch.bfloat16)
    step(conv_problem(2, 1, C=1280), torch.bfloat16)
    step(ssd_problem(2, 1, H=16, P=64, G=1, N=128), torch.bfloat16)
    step(selective_problem(2, 1, C=256, G=1, N=16), torch.bfloat16)
    step(modal_problem(2, 1, C=256, G=256, N=8), torch.bfloat16)


def largest_tiles():
    for state_size, dtype in ((128, torch.float32), (MAX_STATE_SIZE, torch.bfloat16)):
        launch(ssd_problem(1, 64, 2, tiles.ssd_tiles(state_size, dtype).head, 1, state_size), dtype)


def every_shape():
    """float16 differs from bfloat16 only in the names of instructions."""
    every_kernel()
    for tile in every_ssd_tile():
        if tile.dtype != torch.float16:  # the gate's tiles take shared memory too
            launch(ssd_problem(1, 64, 2, tile.head, 1, tile.state), tile.dtype)
    for tile, decay in itertools.product(every_delta_tile(), ("head", "channel")):
        launch(delta_problem(1, 128, 4, 128, 2, tile.keys, decay=decay, chunk_size=64), tile.dtype)
    launch(delta_problem(2, 64, H=3, V=80, K=20, states=False, extras=False), torch.float16)
    launch(ssd_problem(2, 64, H=3, P=80, G=1, N=20, states=False), torch.float16)
    for dtype in (torch.float32, torch.bfloat16):
        for state_size, ranks in ((32, 3), (128, None), (128, 4), (MAX_STATE_SIZE, None)):
            launch(mamba3_problem(1, 64, P=64, N=state_size, F=state_size // 4, R=ranks), dtype)
        launch(conv_problem(C=128, G=2, W=128), dtype)
        launch(selective_problem(C=64, G=1, N=MAX_STATE_SIZE), dtype)
        launch(modal_problem(C=64, G=4, N=MAX_STATE_SIZE), dtype)
    launch(modal_problem(C=64, G=4, N=16), torch.bfloat16)  # products are the default
    launch(modal_problem(C=64, G=4, N=32, pairs=False), torch.bfloat16)
    launch(selective_problem(C=256, G=1, N=16), torch.float32)
    launch(modal_problem(C=256, G=256, N=16, pairs=False), torch.float32)
    for taps in (1, 7, 128):
        launch(conv_problem(C=64, W=taps), torch.float32)
    launch(conv_problem(C=48, G=2, W=40), torch.float32)
    launch(norm_problem((4, 8192), gate=False, bias=False), torch.bfloat16)
    launch(norm_problem((4, 24), norm_before_gate=True), torch.float32)
    x, spanning = torch.ones(4, 64, requires_grad=True, device="meta"), NormOptions(1e-5, 64, 128, False, torch.clone)
    gated_rms_norm(x, x[0].detach(), x, None, spanning).backward(x)


def small():
    for problem in SMALL.values():
        launch(problem, torch.bfloat16)
    for problem in STEP_PROBLEMS.values():
        step(problem, torch.float32)


SCENARIOS = {
    "everything": lambda note: each_candidate(lambda index: note(index) or (shipped(), every_shape())),
    "candidates": lambda note: each_candidate(lambda index: note(index) or every_kernel()),
    "defaults": lambda note: every_shape(),
    "kernels": lambda note: each_candidate(lambda index: note(index) or every_kernel()),  # one launch of each
    "kernels-but-delta": lambda note: each_candidate(lambda index: note(index) or every_kernel(with_delta=False)),
    "largest": lambda note: largest_tiles(),
    "shipped": lambda note: shipped(),
    "lengths": lambda note: many_lengths(),
    "launches": lambda note: each_candidate(lambda index: note(index) or small()),  # listed, and not compiled
}


def described(kernel, grid, constants):
    """A launch, without what the interpreter ignores."""
    sizes = {name: str(value) for name, value in constants.items() if name.isupper() and not torch.is_tensor(value)}
    return {"kernel": kernel.__name__, "programs": grid[0], **sizes}


def work(target, scenario):
    """Prints a JSON line for each compilation."""
    context, names = {"triton": triton.__version__, "candidate": 0}, set()

    def show(report):
        print(json.dumps(context | report), flush=True)

    def on_new(compiled):
        metadata, report = compiled.kernel.metadata, compiled.report()
        needs = {
            "KiB of shared memory": (metadata.shared / 1024, target.shared_kib),
            "columns of tensor memory": (getattr(metadata, "tmem_size", 0) or 0, _TENSOR_MEMORY_COLUMNS),
            "threads": (metadata.num_warps * target.gpu.warp_size, _MOST_THREADS),
        }
        faults = [f"needs {need:g} {what}, of {limit}" for what, (need, limit) in needs.items() if need > limit]
        show(report | {"warps": metadata.num_warps} | ({"fault": " and ".join(faults)} if faults else {}))

    compile_instead_of_launching(target.gpu, on_new)
    compile_only = triton.runtime.JITFunction.run

    @functools.wraps(compile_only)
    def run(kernel, *arguments, grid, **options):
        if scenario == "launches":
            show(described(kernel, grid, options))
        elif not scenario.startswith("kernels") or kernel.__name__ not in names:
            names.add(kernel.__name__)
            try:
                compile_only(kernel, *arguments, grid=grid, **options)
            except Exception as error:
                show(described(kernel, grid, options) | {"fault": f"{type(error).__name__}: {str(error)[-400:]}"})

    triton.runtime.JITFunction.run = run
    SCENARIOS[scenario](lambda index: context.update(candidate=index))


def compiled(triton_name, target, scenario):
    """The reports of `work`, from a process of its own, since a compiler's failed assertion would end this one."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    einops = list(CHECKOUT.glob(".wheels/*/einops-*.whl"))[:1] if triton_name == "oldest" else []
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [CHECKOUT / "tests", CHECKOUT, *einops]))
    program = f"from support.ahead_of_time import TARGETS, work; work(TARGETS[{target!r}], {scenario!r})"
    command = [TRITONS[triton_name], "-X", "faulthandler", "-c", program]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    reports = [json.loads(line) for line in result.stdout.splitlines()]
    crash = {"triton": triton_name, "candidate": 0, "kernel": "the process", "fault": result.stderr[-6000:]}
    return [*reports, crash] if result.returncode else reports


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tritons", nargs="+", choices=TRITONS, default=list(TRITONS))
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--scenario", choices=["everything", "candidates", "defaults", "kernels"], default="everything")
    chosen, failed = parser.parse_args(), False
    for target, triton_name in itertools.product(chosen.targets, chosen.tritons):
        reports = compiled(triton_name, target, chosen.scenario)
        faulty, missing = [r for r in reports if "fault" in r], kernels_in_source() - {r["kernel"] for r in reports}
        most = max((r.get("shared", 0) for r in reports if not r["candidate"]), default=0) / 1024
        print(f"{target}, Triton {reports[0]['triton']}: {len(reports)} compiled, defaults within {most:.0f} KiB")
        for report in faulty:
            sizes = " ".join(f"{name}={value}" for name, value in report.items() if name.isupper() or name == "warps")
            verdict = f"candidate {report['candidate']} of" if report["candidate"] else "FAILED"
            print(f"  {verdict} {report['kernel']} {sizes}: {report['fault']}")
        if missing:
            print(f"  FAILED to reach {', '.join(sorted(missing))}")
        sys.stdout.flush()
        failed |= bool(missing) or any(not report["candidate"] for report in faulty)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
