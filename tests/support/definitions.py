"""Each mixer written out densely in plain torch, with none of the library's operators."""

import math

import torch
import torch.nn.functional as F

from ssm_megatron.mixers import GatedDeltaConfig, HyenaConfig, Mamba1Config, Mamba2Config, Mamba3Config, ShortConvConfig


def _conv(x, weight, bias=None):
    padded = F.pad(x.permute(1, 2, 0), (weight.shape[-1] - 1, 0))
    return F.conv1d(padded, weight, bias, groups=len(weight)).permute(2, 0, 1)


def mamba2(settings, weights, hidden):
    scanned, mlp, heads = settings.sizes(hidden.shape[-1])
    keys = settings.groups * settings.state_size
    projected = F.linear(hidden, weights["in_proj.weight"], weights.get("in_proj.bias"))
    multipliers = torch.tensor([1, *settings.in_proj_multipliers], dtype=hidden.dtype)
    projected = projected * multipliers.repeat_interleave(torch.tensor([2 * mlp, scanned, scanned, keys, keys, heads]))
    mlp_gate, mlp_value, z, xBC, dt = projected.split([mlp, mlp, scanned, scanned + 2 * keys, heads], -1)
    xBC = _conv(xBC, weights["conv1d.weight"], weights.get("conv1d.bias"))
    x, B, C = F.silu(xBC).split([scanned, keys, keys], -1)
    x = x.unflatten(-1, (heads, -1))
    B, C = (t.unflatten(-1, (settings.groups, -1)).repeat_interleave(heads // settings.groups, 2) for t in (B, C))
    dt = F.softplus(dt + weights["dt_bias"]).clamp(*settings.dt_limit or (0, None))

    total_step = (dt * -weights["A_log"].exp()).cumsum(0)
    decay = (total_step[:, None] - total_step[None]).exp() * torch.ones(len(x), len(x)).tril()[..., None, None]
    y = torch.einsum("ijbh,ibhn,jbhn,jbh,jbhp->ibhp", decay, C, B, dt, x) + weights["D"].view(heads, -1) * x

    def norm(values):
        groups = values.unflatten(-1, (settings.groups, -1))
        return F.rms_norm(groups, groups.shape[-1:], eps=settings.norm_eps).flatten(-2) * weights["norm.weight"]

    y, gate = y.flatten(-2), F.silu(z)
    y = y * gate if settings.norm == "off" else norm(y * gate) if settings.norm == "after_gate" else norm(y) * gate
    y = torch.cat([F.silu(mlp_gate) * mlp_value, y], -1)
    return F.linear(y, weights["out_proj.weight"], weights.get("out_proj.bias"))


def mamba3(settings, weights, hidden):
    """As mamba-ssm has it: B and C turn by the running angle, and the state does not."""
    (inner, heads), ranks, size = settings.sizes(hidden.shape[-1]), settings.rank, settings.state_size
    keys, count = ranks * settings.groups * size, int(size * settings.rope_fraction / 2)
    projected = F.linear(hidden, weights["in_proj.weight"])
    z, x, B, C, dt, A, trapezoid, angles = projected.split([inner, inner, keys, keys, heads, heads, heads, count], -1)
    dt, trapezoid = F.softplus(dt + weights["dt_bias"]), trapezoid.sigmoid()
    A = F.softplus(A) if settings.A_activation == "softplus" else A.relu() + 1 / (1 + (-A).relu())
    phases = F.pad((math.pi * angles.tanh()[:, :, None] * dt[..., None]).cumsum(0), (0, size // 2 - count))

    def turned(rows, name):
        rows = rows.unflatten(-1, (ranks, settings.groups, size))
        rows = F.rms_norm(rows, [size], weights[f"{name}_norm.weight"], settings.norm_eps)
        rows = rows.repeat_interleave(heads // settings.groups, 3).transpose(2, 3) + weights[f"{name}_bias"]
        pairs = (rows[..., ::2], rows[..., 1::2]) if ranks == 1 else rows.chunk(2, -1)
        return torch.view_as_real(torch.complex(*pairs) * (1j * phases[:, :, :, None]).exp()).flatten(-2)

    x, z = (t.unflatten(-1, (heads, 1, -1)) * weights.get(name, 1) for t, name in ((x, "mimo_x"), (z, "mimo_z")))
    written, decay = x.mT @ turned(B, "B"), (-A.clamp(min=settings.A_floor) * dt).exp()[..., None, None]
    own, late = (dt * trapezoid)[..., None, None], (dt * (1 - trapezoid))[..., None, None]
    states = [own[0] * written[0]]
    for t in range(1, len(x)):
        states.append(decay[t] * (states[-1] + late[t] * written[t - 1]) + own[t] * written[t])
    y = turned(C, "C") @ torch.stack(states).mT + weights["D"][:, None, None] * x
    if settings.output_norm:
        y = F.rms_norm(y, y.shape[-1:], eps=settings.norm_eps) * weights["norm.weight"].view(heads, 1, -1)
    return F.linear((y * F.silu(z) * weights.get("mimo_o", 1)).sum(3).flatten(2), weights["out_proj.weight"])


def mamba1(settings, weights, hidden):
    x, z = F.linear(hidden, weights["in_proj.weight"], weights.get("in_proj.bias")).chunk(2, -1)
    x = F.silu(_conv(x, weights["conv1d.weight"], weights.get("conv1d.bias")))
    sizes = [weights["dt_proj.weight"].shape[1], settings.state_size, settings.state_size]
    dt, B, C = (
        t
        if settings.inner_norms == "off"
        else F.rms_norm(t, t.shape[-1:], weights.get(f"{name}_norm.weight"), settings.norm_eps)
        for name, t in zip(["dt", "B", "C"], F.linear(x, weights["x_proj.weight"]).split(sizes, -1), strict=True)
    )
    dt = F.softplus(F.linear(dt, weights["dt_proj.weight"], weights["dt_bias"])).clamp(*settings.dt_limit or (0, None))
    state, outputs = 0, []
    for t in range(len(x)):
        state = state * (dt[t, :, :, None] * -weights["A_log"].exp()).exp() + (dt[t] * x[t])[..., None] * B[t, :, None]
        outputs.append((state * C[t, :, None]).sum(-1))
    y = (torch.stack(outputs) + weights["D"] * x) * F.silu(z)
    return F.linear(y, weights["out_proj.weight"], weights.get("out_proj.bias"))


def short_conv(settings, weights, hidden):
    B, C, x = F.linear(hidden, weights["in_proj.weight"], weights.get("in_proj.bias")).chunk(3, -1)
    y = C * _conv(B * x, weights["conv1d.weight"], weights.get("conv1d.bias"))
    return F.linear(y, weights["out_proj.weight"], weights.get("out_proj.bias"))


def gated_delta(settings, weights, hidden):
    heads, size = settings.value_heads or settings.key_heads, settings.key_head_dim
    keys, values = settings.key_heads * size, heads * settings.value_head_dim
    projected = F.linear(hidden, weights["in_proj.weight"], weights.get("in_proj.bias"))
    edges = [convolved := 2 * keys + values, gated := convolved + (settings.gate_rank or values), gated + heads]
    qkv, z, beta, alpha = projected.tensor_split(edges, -1)
    q, k, v = F.silu(_conv(qkv, weights["conv1d.weight"], weights.get("conv1d.bias"))).split([keys, keys, values], -1)
    q, k = (t.unflatten(-1, (-1, size)).repeat_interleave(heads // settings.key_heads, 2) for t in (q, k))
    q, k = (t / (t.square().sum(-1, keepdim=True) + 1e-6).sqrt() if settings.normalize_qk else t for t in (q, k))
    v, beta = v.unflatten(-1, (heads, -1)), beta.sigmoid()[..., None, None] * (1 + settings.negative_eigenvalues)
    decay = torch.ones_like(k)
    if settings.decay != "off":
        alpha = F.linear(alpha, weights["decay_proj.weight"]) if settings.decay_rank else alpha
        steps = F.softplus(alpha + weights["dt_bias"]).unflatten(-1, (heads, -1))
        decay = decay * (-weights["A_log"].exp()[:, None] * steps).exp()

    erase = torch.eye(size) - beta * k[..., :, None] * k[..., None, :]
    transitions, writes = erase * decay[..., None, :], beta * k[..., :, None] * v[..., None, :]
    state, outputs = torch.zeros_like(writes[0]), []
    for t in range(len(hidden)):
        state = transitions[t] @ state + writes[t]
        outputs.append((q[t, ..., None] * state).sum(-2) / size**0.5)
    y = F.rms_norm(torch.stack(outputs), v.shape[-1:], weights["out_norm.weight"], settings.norm_eps).flatten(-2)
    z = F.linear(z, weights["gate_proj.weight"]) if settings.gate_rank else z
    return F.linear(y * getattr(F, settings.gate)(z), weights["out_proj.weight"], weights.get("out_proj.bias"))


def _hyena_taps(name, settings, weights, length):
    """[G,W], the current token's first."""
    if name == "modal":
        log_poles, residues = -weights["log_rates"].exp(), weights["residues"]
        if settings.complex:
            log_poles, residues = torch.complex(log_poles, weights["angles"]), torch.view_as_complex(residues)
        return (
            (residues[..., None] * (log_poles[..., None] * torch.arange(settings.truncate or length)).exp()).sum(1).real
        )
    time = torch.arange(settings.taps).double() / settings.taps
    if name == "implicit":
        angles = 2 * math.pi * time[:, None] * torch.arange(1, settings.bands + 1)
        features = torch.cat([time[:, None], angles.cos(), angles.sin()], 1)
        for layer in range(settings.depth):
            features = F.linear(features, weights[f"weight_{layer}"], weights[f"bias_{layer}"]).sin()
    taps = weights["readout"] @ features.T if name == "implicit" else weights["weight"].flip(1)
    if name == "short":
        return taps
    rates = torch.logspace(*map(math.log10, settings.decay_range), len(taps), dtype=torch.float64)
    return taps * (-rates[:, None] * time).exp()


def hyena(settings, weights, hidden):
    size, inner = (
        hidden.shape[-1],
        {k.removeprefix("filter."): t for k, t in weights.items() if k.startswith("filter.")},
    )
    streams = F.linear(hidden, weights["in_proj.weight"], weights.get("in_proj.bias"))
    streams = _conv(streams, weights["conv1d.weight"], weights.get("conv1d.bias"))
    pieces = streams.split(settings.interleave or size, -1)
    x2, x1, v = (torch.cat(pieces[index::3], -1) for index in range(3))
    taps = _hyena_taps(settings.filter, getattr(settings, settings.filter), inner, len(hidden))
    filtered = _conv(x1 * v, taps.repeat_interleave(size // len(taps), 0).flip(1)[:, None])
    y = x2 * (filtered + inner.get("D", 0) * x1 * v)
    return F.linear(y, weights["out_proj.weight"], weights.get("out_proj.bias"))


DEFINITIONS = {
    Mamba1Config: mamba1,
    Mamba2Config: mamba2,
    HyenaConfig: hyena,
    GatedDeltaConfig: gated_delta,
    Mamba3Config: mamba3,
    ShortConvConfig: short_conv,
}
