"""Which backend serves a call: by argument, by the process's default, and for an operator that we do not ship."""

import importlib

import pytest
import torch

from ssm_megatron import ops
from ssm_megatron.ops import Backend, NpuOptions, dispatch
from ssm_megatron.ops.backends import Request
from support.compiler import Whole, fresh_compiler  # noqa: F401


@pytest.fixture(autouse=True)
def own_default():
    earlier = dispatch.default()
    yield
    dispatch.set_default(earlier)


def fused_calls(norm, backend):
    calls = importlib.import_module("support.ascend.operators").calls
    calls.clear()
    norm(torch.ones(2, 4), torch.ones(4), backend=backend)
    return calls["npu_rms_norm"]


@pytest.mark.ascend
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_call_takes_its_own_switches_before_the_default(compiled):
    norm = Whole(ops.gated_rms_norm) if compiled else ops.gated_rms_norm
    backends = ["npu", Backend("npu"), Backend("npu", NpuOptions()), Backend("npu", NpuOptions(rms_norm=False))]
    assert [fused_calls(norm, backend) for backend in backends] == [1, 1, 1, 0]
    ops.set_npu_options(rms_norm=False)
    assert [fused_calls(norm, backend) for backend in backends] == [0, 0, 1, 0]


def test_the_default_serves_only_auto():
    request, switches = Request("ssd", "cpu"), NpuOptions(fft=True)
    dispatch.set_default(Backend("torch", switches))
    assert dispatch.set_default(Backend("reference")) == Backend("torch", switches)
    assert dispatch.resolve("auto", request) == ("reference", switches)
    assert dispatch.resolve("torch", request).name == "torch"


@pytest.mark.parametrize(
    ("backend", "operator", "device", "expected"),
    [
        ("auto", "ssd", "cuda", ("triton", "torch")),
        ("auto", "ssd", "npu", ("npu",)),
        ("auto", "ssd", "mps", ("torch",)),
        ("triton", "ssd", "npu", ("triton",)),
        ("triton", "swiglu", "npu", ("npu",)),
        ("triton", "swiglu", "cuda", ("torch",)),
        ("reference", "scan_update", "cuda", ("torch",)),
    ],
)
def test_candidates(backend, operator, device, expected):
    assert dispatch.candidates(backend, Request(operator, device)) == expected


OPERATOR = """
from torch import Tensor

from ssm_megatron.ops import Backend
from ssm_megatron.ops.compiling import compilable
from ssm_megatron.ops.dispatch import Operator

SCALED = Operator("scaled", __package__, ("reference", "torch"))


@compilable(like_output=lambda v, **others: v)
def scaled(v: Tensor, *, scale: float | None = None, backend: str | Backend = "auto") -> Tensor:
    return SCALED.select(backend, v).FACTOR * (scale or 1) * v
"""


@pytest.fixture
def scaled(tmp_path, monkeypatch):
    (folder := tmp_path / "scaling").mkdir()
    for name, text in {"operator": OPERATOR, "reference": "FACTOR = 2", "torch": "FACTOR = 3"}.items():
        (folder / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(dispatch, "OPERATORS", dict(dispatch.OPERATORS))
    module = importlib.import_module("scaling.operator")
    dispatch.OPERATORS["scaled"] = module.SCALED  # which only the first import registers
    return module.scaled


def test_a_new_operator_is_one_folder(scaled):
    x = torch.ones(1, requires_grad=True)
    assert [scaled(x, backend=name).item() for name in ("reference", "torch", "auto")] == [2, 3, 3]
    assert torch.autograd.grad(Whole(scaled)(x, scale=5.0, backend=Backend("reference")), x)[0] == 10


@pytest.mark.ascend
def test_an_operator_without_triton_kernels_runs_under_the_npus_triton_switch(scaled):
    assert scaled(torch.ones(1), backend=Backend("npu", NpuOptions(triton=True))) == 3


@pytest.mark.parametrize("length_first", [False, True])
def test_swiglu_compiles_whole(length_first):
    pair = torch.randn(3, 2, 8, requires_grad=True)
    given = pair.transpose(0, 1) if length_first else pair
    found, expected = Whole(ops.swiglu)(given), ops.swiglu(given)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), pair) for y in (found, expected)))


def test_swiglu_refuses_halves_of_two_sizes():
    with pytest.raises(ValueError, match=r"swiglu: .* even last dimension, not \[2, 3\]"):
        ops.swiglu(torch.ones(2, 3))
