"""The signatures, norms, `mamba_inner_fn` and `_ref` functions, beside those of mamba-ssm."""

import inspect

import pytest
import torch
from torch import rand, randn

from ssm_megatron.dropins import MODULES, conv, inner, norm, references, residual_norm
from support import original_mamba
from support.dropin_loops import conv_loop
from support.problems import assert_agree

pytestmark = pytest.mark.slow  # importing the original takes seconds
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="the original's kernels take CPU tensors only there")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, repr(p.default)) for p in parameters if p.name != "state_dtype"]  # ours add it, last


def test_every_served_name_has_the_originals_signature():
    pytest.importorskip("transformers")
    compared = {}
    for module in original_mamba.SERVED:
        for name, ours in MODULES[module].items():
            theirs = getattr(original_mamba.modules()[module], name)
            if theirs is None:  # it comes from causal_conv1d
                continue
            compared[module, name] = signature(ours), signature(theirs)
            for method in vars(theirs):
                if not method.startswith("_") and callable(getattr(theirs, method)):
                    compared[module, name, method] = (
                        signature(getattr(ours, method)),
                        signature(getattr(theirs, method)),
                    )
    assert len(compared) > 100 and {key: pair for key, pair in compared.items() if pair[0] != pair[1]} == {}


def solve(function, arguments):
    """The results, the arguments afterwards, and the gradients."""
    given = {key: value.clone() if torch.is_tensor(value) else value for key, value in arguments.items()}
    leaves = {
        key: value.requires_grad_()
        for key, value in given.items()
        if torch.is_tensor(value) and (value.is_floating_point() or value.is_complex()) and key != "rowscale"
    }
    results = function(**given)
    results = results if isinstance(results, tuple) else (results,)
    gradients = torch.autograd.grad(sum(r.real.float().sin().sum() for r in results), list(leaves.values()))
    found = dict(enumerate(results)) | dict(zip(leaves, gradients, strict=True))
    return {key: torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for key, t in found.items()}


def assert_same(ours, theirs, arguments, tolerance=1e-4):
    found, expected = solve(ours, arguments), solve(theirs, arguments)
    assert {key: value.dtype for key, value in found.items()} == {key: value.dtype for key, value in expected.items()}
    assert_agree(found, expected, tolerance)


def rates(*shape, is_complex=False):
    return torch.complex(-rand(shape), randn(shape)) if is_complex else -rand(shape)


@pytest.mark.parametrize("is_complex", [False, True])
def test_selective_scan_ref(original, is_complex):
    A, tokens = rates(6, 3, is_complex=is_complex), 10 if is_complex else 5
    arguments = {key: randn(2, 6, 5) for key in ("u", "delta", "z")} | {"D": randn(6), "delta_bias": randn(6), "A": A}
    arguments |= {"delta_softplus": True, "return_last_state": True, "B": randn(2, 2, 3, tokens)}
    for C in randn(2, 3, tokens), torch.randn_like(A):
        theirs = original.selective_scan_interface.selective_scan_ref
        assert_same(references.selective_scan_ref, theirs, arguments | {"C": C})


def inner_arguments(is_complex=False):
    size = 6 if is_complex else 3
    shapes = {"xz": (2, 8, 5), "conv1d_weight": (4, 1, 3), "conv1d_bias": (4,), "x_proj_weight": (2 + 2 * size, 4)}
    shapes |= {"delta_proj_weight": (4, 2), "out_proj_weight": (7, 4), "out_proj_bias": (7,), "D": (4,)}
    shapes |= {"delta_bias": (4,), "B_proj_bias": (size,), "C_proj_bias": (size,)}
    return {key: randn(shape) / 2 for key, shape in shapes.items()} | {"A": rates(4, 3, is_complex=is_complex)}


@pytest.mark.parametrize("ours", [inner.mamba_inner_fn, references.mamba_inner_ref])
@pytest.mark.parametrize("is_complex", [False, True])
def test_mamba_inner(original, ours, is_complex):
    arguments, theirs = inner_arguments(is_complex), original.selective_scan_interface.mamba_inner_ref
    assert_same(ours, theirs, arguments)
    assert_same(ours, theirs, arguments | {"B": torch.randn_like(arguments["A"]), "B_proj_bias": None})


def test_mamba_inner_fn_normalises_B_C_and_the_projected_delta(original, monkeypatch):
    scans, unit = original.selective_scan_interface, original.layer_norm.rms_norm_ref
    weights = {"dt_rms_weight": randn(4), "b_rms_weight": randn(3), "c_rms_weight": randn(3)}

    def scan(u, delta, A, B, C, *others, **options):
        delta, B, C = (unit(t.mT, w, None, eps=0.1).mT for t, w in zip((delta, B, C), weights.values(), strict=True))
        return scans.selective_scan_ref(u, delta, A, B, C, *others, **options)

    monkeypatch.setattr(scans, "selective_scan_fn", scan)
    ours = lambda **given: inner.mamba_inner_fn(**given, **weights, b_c_dt_rms_eps=0.1)  # noqa: E731
    assert_same(ours, scans.mamba_inner_ref, inner_arguments())


def test_mamba_inner_fn_takes_the_float32_bias_that_transformers_gives_a_bfloat16_model():
    given = inner_arguments()
    narrow = {key: value.bfloat16() for key, value in given.items() if key == "xz" or key.endswith("weight")}
    assert_agree({0: inner.mamba_inner_fn(**given | narrow)}, {0: inner.mamba_inner_fn(**given)}, 2e-2)


def test_mamba2_refs(original):
    common = {"A": rates(4), "dt_bias": randn(4), "D": randn(4, 2), "chunk_size": 4}
    scan = {"x": randn(2, 8, 4, 2), "dt": randn(2, 8, 4), "B": randn(2, 8, 2, 3), "C": randn(2, 8, 2, 3)}
    scan |= {"z": randn(2, 8, 4, 2), "dt_softplus": True}
    filtered = {"conv1d_weight": randn(20, 3), "conv1d_bias": randn(20), "ngroups": 2, "dt_limit": (0.3, 1.0)}
    projected = {"zxbcdt": randn(2, 8, 32), "outproj_weight": randn(5, 8), "outproj_bias": randn(5)}
    by_channel = {"dt": randn(2, 8, 4, 2), "A": rates(8, 3), "dt_bias": randn(4, 2), "D": randn(4)}
    for name, arguments in [
        ("ssd_chunk_scan_combined_ref", common | scan),
        ("ssd_selective_scan", scan | by_channel),
        ("mamba_conv1d_scan_ref", common | filtered | {"xBC": randn(2, 8, 20), "dt": randn(2, 8, 4)}),
        ("mamba_split_conv1d_scan_ref", common | filtered | projected),
        ("mamba_split_conv1d_scan_ref", common | filtered | projected | {"rmsnorm_weight": randn(8)}),
    ]:
        assert_same(getattr(references, name), getattr(original.ssd_combined, name), arguments)


@pytest.mark.parametrize(("heads", "groups"), [((), ()), ((4,), (2,))])
def test_selective_state_update_ref(original, heads, groups):
    x, dt, z = randn(3, 2, *heads, 5)
    arguments = x, dt, rates(*heads, 5, 3), *randn(2, 2, *groups, 3), randn(*heads, 5), z, randn(*heads, 5), True
    ours, theirs = randn(2, *heads, 5, 3).repeat(2, *[1] * (2 + len(heads))).chunk(2)
    found = references.selective_state_update_ref(ours, *arguments)
    expected = original.selective_state_update.selective_state_update_ref(theirs, *arguments)
    assert_agree({"y": found, "state": ours}, {"y": expected, "state": theirs}, 1e-5)


def norm_arguments(*names):
    shapes = {"weight": (8,), "bias": (8,), "weight1": (8,), "bias1": (8,), "rowscale": (1, 3)}
    return {"bias": None, "eps": 0.1} | {name: randn(shapes.get(name, (1, 3, 8))) for name in ("x", "weight", *names)}


@interpreted
@pytest.mark.parametrize("name", ["layer_norm_fn", "rms_norm_fn"])
@pytest.mark.parametrize("given", ["", "bias residual rowscale", "bias residual x1 weight1 bias1"])
def test_adding_norms_equal_the_originals_kernels(original, name, given):
    arguments = norm_arguments(*given.split()) | {"prenorm": bool(given)}
    assert_same(getattr(residual_norm, name), getattr(original.layer_norm, name), arguments)


@interpreted
@pytest.mark.parametrize("in_fp32", [False, True])
@pytest.mark.parametrize("residual", [None, torch.float16, torch.float32])
def test_the_residual_stream_has_the_originals_type(original, residual, in_fp32):
    arguments = {"x": randn(3, 8).half(), "weight": randn(8).half(), "bias": None, "prenorm": True}
    arguments |= {"residual": residual and randn(3, 8, dtype=residual), "residual_in_fp32": in_fp32}
    assert_same(residual_norm.rms_norm_fn, original.layer_norm.rms_norm_fn, arguments, 4e-3)


@pytest.mark.parametrize("kind", ["layer_norm", "rms_norm"])
def test_dropout_is_the_originals_under_the_returned_masks(original, kind):
    arguments = norm_arguments("bias", "residual", "x1", "weight1") | {"dropout_p": 0.3, "prenorm": True}
    *found, mask, mask1 = getattr(residual_norm, f"{kind}_fn")(**arguments, return_dropout_mask=True)
    assert 0.5 < torch.cat([mask, mask1]).float().mean() < 0.9 and not torch.equal(mask, mask1)
    arguments |= {"dropout_mask": mask, "dropout_mask1": mask1}
    theirs = getattr(original.layer_norm, f"{kind}_ref")
    assert_agree(dict(enumerate(found)), dict(enumerate(theirs(**arguments))), 1e-5)
    assert_same(getattr(references, f"{kind}_ref"), theirs, arguments)


def test_rms_norm_drops_only_in_training_and_feeds_a_linear_layer():
    layer, x, matrix = residual_norm.RMSNorm(8, dropout_p=0.5), randn(9, 8), randn(3, 8)
    assert (layer(x) == 0).any()
    y, total = residual_norm.layer_norm_linear_fn(x, layer.weight, None, matrix, None, x, 1e-5, True, is_rms_norm=True)
    assert_agree({"y": y, "sum": total}, {"y": layer.eval()(x, x) @ matrix.T, "sum": 2 * x}, 1e-5)


@interpreted
@pytest.mark.parametrize("options", [{}, {"group_size": 4, "norm_before_gate": False}])
def test_gated_norms(original, options):
    arguments, theirs = norm_arguments("bias", "z") | options, original.layernorm_gated
    assert_same(norm.layernorm_fn, theirs.layernorm_fn, arguments)
    assert_same(references.gated_rms_norm_ref, theirs.rms_norm_ref, arguments)
    layers = norm.LayerNorm(8, **options), theirs.LayerNorm(8, **options)
    assert_agree(*(layer.state_dict() | {"y": layer(arguments["x"], arguments["z"])} for layer in layers), 1e-5)


def conv_arguments():
    return {"x": randn(2, 6, 5), "weight": randn(6, 4), "bias": randn(6), "initial_states": randn(2, 6, 3)}


def test_causal_conv1d_ref():
    arguments = conv_arguments() | {"return_final_states": True, "activation": "silu"}
    assert_agree(solve(references.causal_conv1d_ref, arguments), solve(conv_loop, arguments), 1e-5)


@pytest.mark.parametrize("positions", [None, torch.tensor([3, 11])])
@pytest.mark.parametrize("tokens", [(), (7,)])
def test_causal_conv1d_update_ref(positions, tokens):
    x, weight, bias, (ours, theirs) = (
        randn(2, 6, *tokens),
        randn(6, 4),
        randn(6),
        randn(2, 6, 5).repeat(2, 1, 1).chunk(2),
    )
    found = references.causal_conv1d_update_ref(x, ours, weight, bias, "silu", positions)
    expected = conv.causal_conv1d_update_function(x, theirs, weight, bias, True, positions, None)
    assert_agree({"y": found, "state": ours}, {"y": expected, "state": theirs}, 1e-5)


def test_causal_conv1d_varlen_states_ref():
    arguments = randn(9, 4), torch.tensor([0, 1, 1, 7, 9]), 3
    assert torch.equal(
        references.causal_conv1d_varlen_states_ref(*arguments), conv.causal_conv1d_varlen_states(*arguments)
    )


def test_the_convolutions_halves_write_into_their_buffers():
    arguments, final, dx = conv_arguments(), torch.empty(2, 6, 3), torch.empty(2, 5, 12)[..., :6].mT
    expected = solve(conv_loop, arguments | {"return_final_states": True, "activation": "silu"})
    x, weight, bias, entering = arguments.values()
    with torch.no_grad():
        y = conv.causal_conv1d_fwd_function(x, weight, bias, None, entering, final, True)
        gradients = conv.causal_conv1d_bwd_function(
            x, weight, bias, y.cos(), None, entering, final.cos(), dx, True, True
        )
    assert gradients[0] is dx
    assert_agree({0: y, 1: final} | dict(zip(arguments, gradients, strict=True)), expected, 1e-5)
