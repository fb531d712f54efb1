"""Compiles, with no GPU, exactly the kernels that the operators would launch.

Run as `python -m support.ahead_of_time TARGET SCENARIO` with TRITON_INTERPRET unset. It prints one JSON line
for each compilation.
"""

import json
import sys
from pathlib import Path

import torch
from triton.backends.compiler import GPUTarget

from benchmarks.compiled.offline import compile_instead_of_launching
from ssm_megatron.backends import triton as backend
from ssm_megatron.backends.triton import tiles
from support.problems import conv_problem, modal_problem, norm_problem, selective_problem, ssd_problem
from support.steps import stepper

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
GPU_ONLY = {"slide_forward", "slide_backward"}  # on Ascend, conv_forward and conv_backward do their work


def kernels_in_source():
    sources = Path(backend.__file__).parent.glob("*_kernels.py")
    parts = (part for path in sources for part in path.read_text().split("\n@triton.jit")[1:])
    return {part.split("def ")[1].split("(")[0] for part in parts}


def launch(problem, dtype):
    problem = problem.rounded(dtype)
    leaves = {name: t.requires_grad_() for name, t in (problem.tokens | problem.shared).items()}
    result = problem.operator(**leaves, **problem.options, backend="triton")
    y = result[0] if isinstance(result, tuple) else result
    y.backward(torch.empty_like(y))


def training_layer(length=1024, dtype=torch.bfloat16, states=False):
    """A layer of a published model, as the mixer calls it."""
    scan = ssd_problem(1, length, H=16, P=64, G=1, N=128, states=states)
    del scan.tokens["z"]
    scan.shared["D"] = scan.shared["D"].reshape(16, -1)[:, 0].contiguous()
    launch(scan, dtype)
    launch(conv_problem(1, length, C=1280, states=states), dtype)
    launch(norm_problem((length, 1024), bias=False), dtype)


def other_layers(length=512, dtype=torch.bfloat16, states=False, pairs=False):
    launch(selective_problem(1, length, C=256, G=1, N=16, states=states), dtype)
    launch(modal_problem(1, length, C=256, G=256, N=16 // (1 + pairs), pairs=pairs, states=states), dtype)
    launch(conv_problem(1, length, C=256, G=16, W=128, states=states, extras=states), dtype)


def shipped():
    training_layer(2048)
    other_layers()


def many_lengths():
    shipped()
    for length in range(300, 1300, 20):
        training_layer(length + length // 20)
        other_layers(length + length // 20)


def decode_steps(dtype=torch.bfloat16):
    problems = [conv_problem(2, 1, C=1280), ssd_problem(2, 1, H=16, P=64, G=1, N=128)]
    problems += [selective_problem(2, 1, C=256, G=1, N=16), modal_problem(2, 1, C=256, G=256, N=8)]
    for problem in problems:
        stepper(problem.rounded(dtype), ("triton", "cpu"), [0, 1])[1](0)


def every_kernel():
    decode_steps()
    training_layer(states=True)
    other_layers(states=True, pairs=True)
    launch(ssd_problem(1, 128, 2, 32, 1, 32, chunk_size=64, states=False), torch.float32)
    launch(conv_problem(C=64, W=9), torch.float32)


def every_tile():
    every_kernel()
    for tile in tiles.every_ssd_tile():
        # float16 differs from bfloat16 only in the instruction's name. Other scenarios reach the last two.
        if tile.dtype != torch.float16 and (tile.state, tile.dtype) not in ((128, torch.bfloat16), (64, torch.float32)):
            launch(ssd_problem(1, 64, 2, tile.head, 1, tile.state, states=False, extras=False), tile.dtype)
    launch(ssd_problem(2, 64, H=3, P=80, G=1, N=20, states=False), torch.float16)
    launch(conv_problem(C=64, W=1), torch.float32)
    launch(conv_problem(C=64, W=7), torch.float32)
    launch(conv_problem(C=64, W=128), torch.float32)
    launch(conv_problem(C=48, G=2, W=40), torch.float32)
    launch(selective_problem(N=256, states=False, extras=False), torch.float32)
    launch(norm_problem((4, 8192), gate=False, bias=False), torch.bfloat16)
    launch(norm_problem((4, 24), norm_before_gate=True), torch.float32)
    spanning = backend.norm.NormOptions(1e-5, 64, 128, False, torch.clone)
    x = torch.ones(4, 64, requires_grad=True)
    backend.gated_rms_norm(x, torch.ones(64), x, None, spanning).backward(x)


if __name__ == "__main__":
    compile_instead_of_launching(TARGETS[sys.argv[1]], lambda kernel: print(json.dumps(kernel.report())))
    {scenario.__name__: scenario for scenario in (shipped, many_lengths, every_kernel, every_tile)}[sys.argv[2]]()
