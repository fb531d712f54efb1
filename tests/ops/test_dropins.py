"""The drop-ins' sequence functions against float64 token loops, in the originals' layouts."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ssm_megatron.dropins.conv import causal_conv1d_fn
from ssm_megatron.dropins.norm import RMSNorm, rmsnorm_fn
from ssm_megatron.dropins.selective import selective_scan_fn
from ssm_megatron.dropins.ssd import mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined
from ssm_megatron.ops import Backend, dispatch
from support.dropin_loops import conv_loop, mixer_loop, norm_definition, selective_loop, ssd_loop
from support.problems import TOLERANCE, assert_agree
from support.targets import needs_interpreter

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
# The second row starts with the label that the first ends with, and has padding in the middle and at the end.
LABELS = torch.tensor([[0] * 6 + [1] + [3] * 4, [3] * 2 + [-1] + [4] * 5 + [-1] * 3], dtype=torch.int32)
with_and_without_labels = pytest.mark.parametrize("seq_idx", [None, LABELS], ids=["rows", "documents"])


@st.composite
def labels(draw):
    rows, length = draw(st.integers(1, 3)), draw(st.integers(1, 9))
    changes = draw(st.lists(st.booleans(), min_size=rows * length, max_size=rows * length))
    return torch.tensor(changes).view(rows, length).cumsum(1) % 4 - draw(st.integers(0, 1))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def solve(function, tensors, options):
    leaves = {name: t.detach().requires_grad_() for name, t in tensors.items()}
    results = function(**leaves, **options)
    found = dict(enumerate(results if isinstance(results, tuple) else [results]))
    generator = torch.Generator().manual_seed(1)
    outputs = [torch.view_as_real(t) if t.is_complex() else t for t in found.values()]
    objective = sum((t * torch.randn(t.shape, generator=generator).bfloat16()).sum() for t in outputs)
    found |= zip(leaves, torch.autograd.grad(objective, list(leaves.values()), materialize_grads=True), strict=True)
    return {name: torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for name, t in found.items()}


def check(function, definition, narrow, wide, dtype=torch.float32, **options):
    """Compares outputs and gradients, with `narrow` in `dtype` and `wide` in float32. Returns them."""
    tensors = {name: t.to(dtype) for name, t in narrow.items()} | wide
    exact = {name: t.to(torch.promote_types(t.dtype, torch.float64)) for name, t in tensors.items()}
    found = solve(function, tensors, options)
    assert_agree(found, solve(definition, exact, options), TOLERANCE[dtype])
    assert found[0].dtype == dtype
    return found


def slow_rates(*shape):
    return -0.1 * torch.randn(shape).mul(0.7).exp()


def conv_tensors(rows=2, length=11, C=6, W=4):
    tokens = {"x": torch.randn(rows, length, C).mT, "initial_states": torch.randn(rows, C, W - 1)}
    return tokens, {"weight": torch.randn(C, W), "bias": torch.randn(C)}


def ssd_tensors(rows=2, length=11, H=4, P=3, G=2, N=5):
    tokens = {name: torch.randn(rows, length, H, P) for name in "xz"} | {"dt": torch.randn(rows, length, H)}
    tokens |= {name: torch.randn(rows, length, G, N) for name in "BC"}
    shared = {"A": slow_rates(H), "D": torch.randn(H), "dt_bias": torch.randn(H) - 1}
    return tokens | {"initial_states": torch.randn(rows, H, P, N)}, shared


@both_dtypes
@with_and_without_labels
def test_conv(dtype, seq_idx):
    options = {"seq_idx": seq_idx, "activation": "silu", "return_final_states": True}
    found = check(causal_conv1d_fn, conv_loop, *conv_tensors(), dtype, **options)
    assert found[1].dtype == dtype


@given(seq_idx=labels(), C=st.integers(1, 5), W=st.integers(1, 6))
def test_conv_of_any_shape(seq_idx, C, W):
    tensors = conv_tensors(*seq_idx.shape, C, W)
    check(causal_conv1d_fn, conv_loop, *tensors, seq_idx=seq_idx, return_final_states=True)


def test_conv_output_is_laid_out_like_its_input():
    x, weight = torch.randn(2, 6, 9), torch.randn(6, 4)
    for given_x in (x, x.mT.contiguous().mT):
        y = causal_conv1d_fn(given_x, weight)
        assert y.stride() == given_x.stride()
        torch.testing.assert_close(y, conv_loop(x, weight))


def test_conv_keeps_padding_out_of_results_and_gradients():
    tokens, shared = conv_tensors()
    options = {"seq_idx": LABELS, "activation": "silu", "return_final_states": True}
    poisoned = tokens | {"x": tokens["x"].masked_fill(LABELS[:, None] < 0, math.nan)}
    assert_agree(solve(causal_conv1d_fn, poisoned | shared, options), solve(conv_loop, tokens | shared, options), 1e-5)


def test_one_strided_buffer_carries_the_conv_state_from_step_to_step():
    x, weight, cache = torch.randn(2, 6, 8), torch.randn(6, 4), torch.zeros(2, 6, 4)
    buffer, past = cache[..., 1:], torch.zeros(2, 6, 3)
    for piece in x.split([5, 2, 1], -1):
        tensors, options = {"x": piece, "weight": weight}, {"return_final_states": True}
        found = solve(causal_conv1d_fn, tensors, options | {"initial_states": buffer, "final_states_out": buffer})
        assert_agree(found, solve(conv_loop, tensors, options | {"initial_states": past}), 1e-5)
        past = found[1].detach().clone()
    assert torch.equal(cache, F.pad(x[..., -3:], (1, 0)))
    assert causal_conv1d_fn(x, weight, return_final_states=True, final_states_out=buffer)[1] is buffer


@both_dtypes
@with_and_without_labels
def test_chunk_scan(dtype, seq_idx):
    options = {"chunk_size": 4, "seq_idx": seq_idx, "dt_softplus": True, "dt_limit": (0.1, 0.7)}
    found = check(mamba_chunk_scan_combined, ssd_loop, *ssd_tensors(), dtype, return_final_states=True, **options)
    assert found[1].dtype == torch.float32


@given(seq_idx=labels(), G=st.integers(1, 3), P=st.integers(1, 4), N=st.integers(1, 4), chunk=st.integers(1, 16))
def test_chunk_scan_of_any_shape(seq_idx, G, P, N, chunk):
    options = {"chunk_size": chunk, "seq_idx": seq_idx, "dt_softplus": True, "return_final_states": True}
    check(mamba_chunk_scan_combined, ssd_loop, *ssd_tensors(*seq_idx.shape, 2 * G, P, G, N), **options)


def test_chunk_scan_raises_negative_steps_to_zero_by_default():
    tokens, shared = ssd_tensors()
    del tokens["z"], tokens["initial_states"]
    check(mamba_chunk_scan_combined, ssd_loop, tokens, {"A": shared["A"]}, chunk_size=None)


@pytest.mark.parametrize(("final", "state_dtype"), [(True, None), (False, torch.float32)])
def test_varlen_states_of_a_padded_batch_of_requests(final, state_dtype):
    """As Megatron's engine pads them: empty requests, and tokens after the last."""
    options = {"seq_idx": torch.tensor([[0] * 5 + [1] + [3] * 3 + [-1] * 2]), "chunk_size": 4, "dt_softplus": True}
    options |= {"cu_seqlens": torch.tensor([0, 5, 6, 6, 9, 9]), "return_varlen_states": True}
    options |= {"return_final_states": final, "state_dtype": state_dtype}
    check(mamba_chunk_scan_combined, ssd_loop, *ssd_tensors(rows=1), **options)
    found = check(mamba_chunk_scan_combined, ssd_loop, *ssd_tensors(rows=1), torch.bfloat16, **options)
    assert found[1 + final].dtype == (state_dtype or torch.bfloat16)


def mixer_tensors(mlp=0, norm=False, project=False):
    """H=4, P=3, G=2, N=5."""
    tokens = {"zxbcdt": torch.randn(2, 11, 2 * mlp + 48), "initial_states": torch.randn(2, 4, 3, 5)}
    shared = {"conv1d_weight": torch.randn(32, 4) / 2, "conv1d_bias": torch.randn(32), "dt_bias": torch.randn(4) - 1}
    shared |= {"A": slow_rates(4), "D": torch.randn(4)} | ({"rmsnorm_weight": torch.randn(12)} if norm else {})
    if project:
        tokens |= {"outproj_weight": torch.randn(7, mlp + 12), "outproj_bias": torch.randn(7)}
    return tokens, shared


@both_dtypes
@pytest.mark.parametrize(
    ("parts", "options"),
    [
        ({}, {}),
        ({"mlp": 3}, {"activation": None, "seq_idx": LABELS, "return_final_states": True}),
        ({"norm": True}, {"dt_limit": (0.1, 0.7), "rmsnorm_eps": 0.5}),
        ({"mlp": 2, "norm": True, "project": True}, {"norm_before_gate": False, "seq_idx": LABELS.abs()}),
    ],
)
def test_split_conv1d_scan(dtype, parts, options):
    options = options | {"chunk_size": 4, "headdim": 3, "ngroups": 2}
    check(mamba_split_conv1d_scan_combined, mixer_loop, *mixer_tensors(**parts), dtype, **options)


def test_split_conv1d_scan_reads_the_head_size_from_D_and_projects_under_autocast():
    tokens, shared = mixer_tensors(norm=True, project=True)
    shared |= {name: tokens.pop(name) for name in ("outproj_weight", "outproj_bias")} | {"D": torch.randn(4, 3)}
    function = torch.autocast("cpu", torch.bfloat16)(mamba_split_conv1d_scan_combined)
    check(function, mixer_loop, tokens, shared, torch.bfloat16, chunk_size=4, ngroups=2)


def selective_tensors(layouts, is_complex=False, rows=2, length=11, N=3):
    """Six channels. A layout is a number of groups, "shared" or "constant"."""
    tokens = {name: torch.randn(rows, 6, length) for name in ("u", "delta", "z")}
    A = torch.complex(slow_rates(6, N), 3 * torch.randn(6, N)) if is_complex else slow_rates(6, N)
    shared = {"A": A, "D": torch.randn(6), "delta_bias": torch.randn(6) - 1}
    for name, layout in zip("BC", layouts, strict=True):
        if layout == "constant":
            shared[name] = torch.randn_like(A)
        else:
            tokens[name] = torch.randn(rows, *([] if layout == "shared" else [layout]), N, length * (1 + is_complex))
    return tokens, shared


@both_dtypes
@pytest.mark.parametrize("is_complex", [False, True], ids=["real", "complex"])
@pytest.mark.parametrize(
    "layouts", [("shared", "shared"), (2, 2), (2, 3), ("constant", 3), ("shared", "constant"), ("constant", "constant")]
)
def test_selective_scan(dtype, is_complex, layouts):
    tensors = selective_tensors(layouts, is_complex)
    found = check(selective_scan_fn, selective_loop, *tensors, dtype, delta_softplus=True, return_last_state=True)
    assert found[0].is_contiguous()
    assert found[1].dtype == torch.float32


@given(rows=st.integers(1, 3), length=st.integers(2, 40), N=st.integers(1, 5), is_complex=st.booleans())
def test_bare_selective_scan_of_any_shape(rows, length, N, is_complex):
    tokens, shared = selective_tensors(("shared", 2), is_complex, rows, length, N)
    del tokens["z"]
    check(selective_scan_fn, selective_loop, tokens | {"delta": tokens["delta"].abs()}, {"A": shared["A"]})


def test_complex_scan_keeps_its_phase_over_many_turns():
    tokens, shared = selective_tensors((2, 2), is_complex=True, rows=1, length=300)
    shared["A"].imag *= 30
    check(selective_scan_fn, selective_loop, tokens, shared, delta_softplus=True, return_last_state=True)


@both_dtypes
@pytest.mark.parametrize("options", [{}, {"group_size": 4, "eps": 0.5, "norm_before_gate": False}])
def test_rmsnorm_fn(dtype, options):
    tokens, shared = {name: torch.randn(2, 5, 12) for name in "xz"}, {n: torch.randn(12) for n in ("weight", "bias")}
    check(rmsnorm_fn, norm_definition, tokens, shared, dtype, **options)


def test_rms_norm_module():
    norm, (x, z) = RMSNorm(12, 0.5, 4, False, dtype=torch.float64), torch.randn(2, 5, 12).double()
    assert (list(norm.state_dict()), norm.bias, norm.weight.tolist()) == (["weight"], None, [1] * 12)
    torch.nn.init.normal_(norm.weight)
    torch.testing.assert_close(norm(x, z), norm_definition(x, norm.weight, None, z, 0.5, 4, False))
    torch.testing.assert_close(norm(x), norm_definition(x, norm.weight, None, None, 0.5, 4))
    norm.reset_parameters()
    assert (norm.weight.dtype, norm.weight.tolist()) == (torch.float64, [1] * 12)


@pytest.mark.slow
@needs_interpreter
def test_triton_kernels_serve_the_originals_layouts(request):
    earlier = dispatch.set_default(Backend("triton"))
    request.addfinalizer(lambda: dispatch.set_default(earlier))
    options = {"chunk_size": 16, "headdim": 3, "ngroups": 2, "seq_idx": LABELS, "return_final_states": True}
    check(mamba_split_conv1d_scan_combined, mixer_loop, *mixer_tensors(mlp=2, norm=True), **options)
    tensors = selective_tensors(("constant", 2), rows=1, length=3)
    check(selective_scan_fn, selective_loop, *tensors, delta_softplus=True, return_last_state=True)
