"""The backends and devices that the conformance suite runs on."""

from typing import NamedTuple

import pytest
import torch


class Target(NamedTuple):
    backend: str
    device: str


needs_interpreter = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is compiled here, not interpreted")

TRITON = [
    pytest.param(Target("triton", "cpu"), id="triton", marks=needs_interpreter),
    pytest.param(Target("triton", "cuda"), id="triton-gpu", marks=pytest.mark.gpu),
]
FAST = [
    pytest.param(Target("torch", "cpu"), id="torch"),
    pytest.param(Target("torch", "cuda"), id="torch-gpu", marks=pytest.mark.gpu),
    pytest.param(Target("triton", "cpu"), id="triton", marks=[needs_interpreter, pytest.mark.slow]),
    TRITON[1],
    pytest.param(Target("npu", "cpu"), id="npu", marks=pytest.mark.ascend),
]
every_target = pytest.mark.parametrize("target", [pytest.param(Target("reference", "cpu"), id="reference"), *FAST])
fast_targets = pytest.mark.parametrize("target", FAST)
triton_targets = pytest.mark.parametrize("target", TRITON)
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
cpu_backends = pytest.mark.parametrize(
    "backend",
    [
        "reference",
        "torch",
        pytest.param("triton", marks=[needs_interpreter, pytest.mark.slow]),
        pytest.param("npu", marks=pytest.mark.ascend),
    ],
)
