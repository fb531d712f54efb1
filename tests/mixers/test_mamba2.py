"""The Mamba-2 mixer on one rank, against its definition written out in float64."""

import pytest
import torch
import torch.nn.functional as F

from ssm_megatron.mixers import Mamba2, Mamba2Config
from ssm_megatron.mixers.parameters import Split
from support.mixers import MAMBA2_VARIANTS, randomized
from support.problems import TOLERANCE, assert_agree
from support.targets import every_target


def definition(settings, weights, hidden):
    """Uses none of the library's operators."""
    scanned, mlp, heads = settings.sizes(hidden.shape[-1])
    keys = settings.groups * settings.state_size
    projected = F.linear(hidden, weights["in_proj.weight"], weights.get("in_proj.bias"))
    mlp_gate, mlp_value, z, xBC, dt = projected.split([mlp, mlp, scanned, scanned + 2 * keys, heads], -1)
    padded = F.pad(xBC.permute(1, 2, 0), (settings.conv_width - 1, 0))
    xBC = F.conv1d(padded, weights["conv1d.weight"], weights.get("conv1d.bias"), groups=padded.shape[1])
    x, B, C = F.silu(xBC).permute(2, 0, 1).split([scanned, keys, keys], -1)
    x = x.unflatten(-1, (heads, -1))
    B, C = (t.unflatten(-1, (settings.groups, -1)).repeat_interleave(heads // settings.groups, 2) for t in (B, C))
    dt = F.softplus(dt + weights["dt_bias"]).clamp(*settings.dt_limit or (0, None))

    elapsed = (dt * -weights["A_log"].exp()).cumsum(0)
    decay = (elapsed[:, None] - elapsed[None]).exp() * torch.ones(len(x), len(x)).tril()[..., None, None]
    y = torch.einsum("ijbh,ibhn,jbhn,jbh,jbhp->ibhp", decay, C, B, dt, x) + weights["D"].view(heads, -1) * x

    def norm(values):
        groups = values.unflatten(-1, (settings.groups, -1))
        return F.rms_norm(groups, groups.shape[-1:], eps=settings.norm_eps).flatten(-2) * weights["norm.weight"]

    y, gate = y.flatten(-2), F.silu(z)
    y = y * gate if settings.norm == "off" else norm(y * gate) if settings.norm == "after_gate" else norm(y) * gate
    y = torch.cat([F.silu(mlp_gate) * mlp_value, y], -1)
    return F.linear(y, weights["out_proj.weight"], weights.get("out_proj.bias"))


def with_gradients(output, hidden, weights):
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    gradients = torch.autograd.grad(output, [hidden, *weights.values()], direction)
    return {
        name: t.detach().cpu() for name, t in zip(["output", "hidden", *weights], [output, *gradients], strict=True)
    }


@every_target
@pytest.mark.parametrize("settings", MAMBA2_VARIANTS.values(), ids=MAMBA2_VARIANTS)
def test_matches_its_definition(target, settings):
    mixer = randomized(Mamba2(16, settings, backend=target.backend))
    hidden = torch.randn(21, 2, 16, generator=torch.Generator().manual_seed(0))
    weights = {name: p.detach().double().requires_grad_() for name, p in mixer.named_parameters()}
    wide = hidden.double().requires_grad_()
    expected = with_gradients(definition(settings, weights, wide), wide, weights)
    mixer, hidden = mixer.to(target.device), hidden.to(target.device).requires_grad_()
    found = with_gradients(mixer(hidden), hidden, dict(mixer.named_parameters()))
    assert_agree(found, expected, TOLERANCE[torch.float32])


def test_flat_tokens_with_boundaries():
    mixer, tokens = randomized(Mamba2(16, MAMBA2_VARIANTS["plain"])), torch.randn(9, 16)
    alone = torch.cat([mixer(document[:, None])[:, 0] for document in tokens.split([4, 0, 5])])
    torch.testing.assert_close(mixer(tokens, cu_seqlens=[0, 4, 4, 9]), alone)


@pytest.mark.parametrize("settings", MAMBA2_VARIANTS.values(), ids=MAMBA2_VARIANTS)
def test_projections_are_called_as_modules(settings):
    mixer, hidden = randomized(Mamba2(16, settings)), torch.randn(5, 1, 16)
    before = mixer(hidden)
    mixer.out_proj.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert torch.equal(mixer(hidden), 2 * before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_dynamics_stay_float32(dtype):
    mixer = Mamba2(16, MAMBA2_VARIANTS["plain"])
    before = mixer.dt_bias.detach().clone()
    torch.nn.Sequential(mixer).to(dtype)
    wide = {name for name, parameter in mixer.named_parameters() if parameter.dtype == torch.float32}
    assert wide == {"A_log", "D", "dt_bias"}
    assert torch.equal(mixer.dt_bias, before)
    assert mixer(torch.randn(5, 1, 16, dtype=dtype)).dtype == dtype
    assert mixer.double().A_log.dtype == torch.float64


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
