"""The npu backend's calls of torch-npu, against the real wheel's schemas and shape functions.

The conformance suite in tests/ops runs on this backend too.
"""

import ast
import re
from pathlib import Path

import pytest
import torch

import ssm_megatron
from ssm_megatron import ops
from ssm_megatron.ops import dispatch, swiglu
from ssm_megatron.ops.attention import npu as fused
from ssm_megatron.ops.attention.operator import causal_attention
from ssm_megatron.ops.backends import Backend, NpuOptions
from ssm_megatron.ops.long_conv import npu as long_conv
from ssm_megatron.ops.norm.npu import rms_norm
from ssm_megatron.parallel.context import locate_tokens
from ssm_megatron_launch.doctor.checks import check_operators
from support.ascend import operators, wheel
from support.problems import assert_agree, long_conv_problem, norm_problem, ssd_problem

pytestmark = pytest.mark.ascend
SWITCHES = {"rms_norm": "npu_rms_norm", "swiglu": "npu_swiglu", "fusion_attention": "npu_fusion_attention"}


@pytest.mark.slow
def test_every_operator_that_the_source_names_is_in_the_wheel():
    root = Path(ssm_megatron.__file__).parents[1]
    sources = [path for folder in ("ssm_megatron", "patches", "launch") for path in (root / folder).rglob("*.py")]
    nodes = [node for path in sources for node in ast.walk(ast.parse(path.read_text()))]
    named = {node.attr for node in nodes if isinstance(node, ast.Attribute) and re.match("npu_(?!options)", node.attr)}
    assert named == operators.IMPLEMENTATIONS.keys() < wheel.schemas().keys()


def test_the_wheels_schemas_reject_a_wrong_call():
    torch_npu, x = operators.torch_npu(), torch.ones(2, 4)
    with pytest.raises(RuntimeError, match=r"Unknown keyword argument 'eps'|expected at most"):
        torch_npu.npu_rms_norm(x, x[0], eps=1e-5)
    assert torch_npu.npu_swiglu(x.to("meta")).shape == (2, 2)


@pytest.mark.slow
@pytest.mark.parametrize("off", [None, *SWITCHES])
def test_each_switch_turns_off_one_operator_and_results_stay_right(off):
    operators.calls.clear()
    backend = Backend("npu", NpuOptions(**({off: False} if off else {})))
    outcomes = check_operators(backend, torch.device("cpu"), [torch.float32, torch.bfloat16, torch.float16])
    assert [outcome for outcome in outcomes if not outcome.passed] == []
    assert operators.calls.keys() == {name for switch, name in SWITCHES.items() if switch != off}


def test_switches_can_be_set_from_python(request):
    request.addfinalizer(ops.set_npu_options)
    ops.set_npu_options(rms_norm=False)
    operators.calls.clear()
    norm_problem().check(("npu", "cpu"))
    assert not operators.calls


@pytest.mark.parametrize("dtypes", [(torch.bfloat16,) * 3, (torch.float32, torch.bfloat16, torch.float16)], ids=str)
@pytest.mark.parametrize("group_size", [8, 24])
def test_norm_takes_any_mix_of_types(dtypes, group_size):
    problem = norm_problem(bias=False, group_size=group_size)
    problem.tokens = {name: t.to(dtype) for (name, t), dtype in zip(problem.tokens.items(), dtypes, strict=False)}
    problem.shared = {"weight": problem.shared["weight"].to(dtypes[2])}
    assert_agree(problem.solve("npu"), problem.truth(), 2e-2)


def test_float16_gates_do_not_overflow():
    x = torch.full((2, 8), 300.0, dtype=torch.float16)
    assert ops.gated_rms_norm(x, torch.ones(8), x, backend="npu").eq(1).all()


def attend(length, heads=2, head_dim=4, cu_seqlens=None, backend="npu", **options):
    query, key, value = torch.randn(3, 1, length, heads, head_dim, generator=torch.Generator().manual_seed(0))
    return causal_attention(query, key, value, locate_tokens(query, cu_seqlens, None), backend=backend, **options)


def test_packed_attention_is_cut_into_calls_within_the_limits(monkeypatch):
    edges = [0, 0, *range(1, 2100, 2), 2100, 2100]
    operators.calls.clear()
    torch.testing.assert_close(attend(2100, cu_seqlens=edges), attend(2100, cu_seqlens=edges, backend="torch"))
    assert operators.calls["npu_fusion_attention"] == 2

    monkeypatch.setattr(fused, "MAX_TOKENS", 10)
    edges = [0, 4, 9, 12, 22]
    torch.testing.assert_close(attend(22, cu_seqlens=edges), attend(22, cu_seqlens=edges, backend="torch"))
    assert operators.calls["npu_fusion_attention"] == 5
    assert not torch.allclose(attend(8, dropout=0.5), attend(8))


def test_a_breach_of_a_limit_names_it_and_the_switch():
    long = torch.empty(1, 2**20 + 1, 1, 4, device="meta")
    for call, message in [
        (
            lambda: attend(4, head_dim=769),
            "head size of at most 768, not 769; set kernels.npu.fusion_attention to false",
        ),
        (lambda: attend(4, heads=257), "at most 256 heads"),
        (lambda: fused._fused_attention(long, long, long, 0, None), "1 to 1,048,576 keys"),
        (lambda: swiglu(torch.ones([2] * 9), "npu"), "1 to 8 dimensions"),
        (lambda: rms_norm(torch.ones(2, 4), torch.ones(2, 4), 0), "a gamma of"),
        (lambda: ssd_problem().solve("npu"), "no float64"),
    ]:
        with pytest.raises(ops.BackendError, match=message):
            call()
    assert swiglu(torch.ones(0, 4), "npu").shape == (0, 2)


@pytest.mark.parametrize("fft", [False, True])
def test_a_long_filter_needs_no_fft_unless_asked(fft, monkeypatch):
    monkeypatch.setattr(long_conv, "_BLOCK_ELEMENTS", 3 * 64 * 15)  # three channels at a time
    with torch.profiler.profile() as profile:
        long_conv_problem(documents=[70, 0, 3]).rounded(torch.float32).check(
            (Backend("npu", NpuOptions(fft=fft)), "cpu")
        )
    assert any("fft" in event.name for event in profile.events()) == fft


def test_scans_and_convolutions_are_another_backends_own():
    for option, other in ((False, "torch"), (True, "triton")):
        for name in ("ssd", "selective_scan", "modal_conv", "causal_conv"):
            operator = dispatch.OPERATORS[name]
            assert operator.select(Backend("npu", NpuOptions(triton=option)), torch.ones(1)) is operator.load(other)
