"""Each mixer on one rank, against its definition written out in float64."""

import re

import pytest
import torch
import torch.nn.functional as F

from ssm_megatron.mixers import (
    AttentionConfig,
    HyenaConfig,
    Mamba1Config,
    Mamba2,
    Mamba2Config,
    MediumFilter,
    MlpConfig,
    MoeConfig,
)
from ssm_megatron.mixers.parameters import Split
from support.definitions import DEFINITIONS
from support.mixers import VARIANTS, build, randomized
from support.problems import TOLERANCE, assert_agree
from support.targets import every_target

every_variant = pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)


def with_gradients(output, hidden, weights):
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    gradients = torch.autograd.grad(output, [hidden, *weights.values()], direction)
    return {
        name: t.detach().cpu() for name, t in zip(["output", "hidden", *weights], [output, *gradients], strict=True)
    }


@every_target
@every_variant
def test_matches_its_definition(target, settings):
    mixer = randomized(build(settings, backend=target.backend))
    hidden = torch.randn(13, 2, 16, generator=torch.Generator().manual_seed(0))
    weights = {name: p.detach().double().requires_grad_() for name, p in mixer.named_parameters()}
    wide = hidden.double().requires_grad_()
    expected = with_gradients(DEFINITIONS[type(settings)](settings, weights, wide), wide, weights)
    mixer, hidden = mixer.to(target.device), hidden.to(target.device).requires_grad_()
    found = with_gradients(mixer(hidden), hidden, dict(mixer.named_parameters()))
    assert_agree(found, expected, TOLERANCE[torch.float32])


@every_variant
def test_flat_tokens_with_boundaries(settings):
    mixer, tokens = randomized(build(settings)), torch.randn(9, 16)
    alone = torch.cat([mixer(document[:, None])[:, 0] for document in tokens.split([4, 0, 5])])
    assert_agree({"y": mixer(tokens, cu_seqlens=[0, 4, 4, 9])}, {"y": alone}, 1e-5)


@every_variant
def test_projections_are_called_as_modules(settings):
    mixer, hidden = randomized(build(settings)), torch.randn(5, 1, 16)
    before = mixer(hidden)
    mixer.out_proj.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert torch.equal(mixer(hidden), 2 * before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@every_variant
def test_dynamics_stay_float32(dtype, settings):
    mixer = build(settings)
    before = {name: p.detach().clone() for name, p in mixer.named_parameters()}
    torch.nn.Sequential(mixer).to(dtype)
    wide = {name for name, parameter in mixer.named_parameters() if parameter.dtype == torch.float32}
    assert wide >= {name for name in before if name.endswith(("A_log", "D", "dt_bias", "rates", "angles", "residues"))}
    assert not any("proj" in name or "conv" in name for name in wide)
    assert all(torch.equal(mixer.get_parameter(name), before[name]) for name in wide)
    assert mixer(torch.randn(5, 1, 16, dtype=dtype)).dtype == dtype
    assert {parameter.dtype for parameter in mixer.double().parameters()} == {torch.float64}


def test_initial_steps_and_rates_lie_in_their_ranges():
    mixer = Mamba2(256, Mamba2Config(head_dim=1, state_size=1, dt_init_range=(0.02, 0.5), A_init_range=(2, 3)))
    steps, rates = F.softplus(mixer.dt_bias), mixer.A_log.exp()
    assert 0.02 <= steps.min() < 0.025 and 0.45 < steps.max() <= 0.5
    assert 2 <= rates.min() < 2.1 and 2.9 < rates.max() <= 3


def test_fused_projection_is_cut_part_by_part():
    mixer = Mamba2(4, Mamba2Config(state_size=2, head_dim=4, groups=2))
    rows = mixer.specs["in_proj.weight"].split
    assert rows == Split({"z": 8, "x": 8, "B": 4, "C": 4, "dt": 2})
    assert rows.take(torch.arange(26), 0, 2).tolist() == [0, 1, 2, 3, 8, 9, 10, 11, 16, 17, 20, 21, 24]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"head_dim": 5}, "head_dim=5 must divide the 32"),
        ({"head_dim": 8, "groups": 3}, "groups=3 must divide the 4 heads"),
        ({"head_dim": 8, "ssm_size": 40}, "ssm_size=40 exceeds"),
        ({"expand": 1.3}, "not a whole number"),
        ({"state_size": 0}, "state_size must be positive"),
        ({"dt_init_range": (0.1, 0.01)}, "dt_init_range must be"),
        ({"norm": "none"}, "norm must be one of"),
    ],
)
def test_impossible_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        Mamba2(16, Mamba2Config(**settings))


def test_modal_poles_are_stable_for_any_parameters():
    mixer = randomized(build(VARIANTS["hyena-complex"]))
    mixer.filter.log_rates.data.uniform_(-50, 50)
    assert mixer(torch.randn(2000, 1, 16)).isfinite().all()


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (Mamba1Config, {"dt_rank": 0}, "dt_rank must be positive, not 0"),
        (Mamba1Config, {"dt_limit": (-1, 2)}, "dt_limit must be in order and not negative, not [-1, 2]"),
        (Mamba2Config, {"ssm_size": 0}, "ssm_size must be positive, not 0"),
        (Mamba2Config, {"expand": float("nan")}, "expand must be positive, not nan"),
        (MediumFilter, {"groups": -1}, "groups must be positive, not -1"),
        (MediumFilter, {"decay_range": (0, 1)}, "decay_range must be positive and in order, not [0, 1]"),
        (HyenaConfig, {"filter": ("short", "long")}, "filter must be one of modal, short, medium, implicit, not"),
        (AttentionConfig, {"rope_fraction": 2}, "rope_fraction must be from 0 to 1, not 2"),
        (MlpConfig, {"first_activation": "tanh"}, "first_activation must be one of swiglu,"),
        (MoeConfig, {"top_k": 0}, "top_k must be positive, not 0"),
    ],
)
def test_a_value_is_checked_by_its_annotation(kind, settings, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        kind(**settings)
