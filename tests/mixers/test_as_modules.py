"""What people do to any torch module, done to every kind of mixer and to plug-ins that know nothing of it."""

import contextlib
import copy
import gc
import io
import sys
import weakref
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils import parametrize, prune
from torch.nn.utils.parametrizations import weight_norm

from ssm_megatron.mixers import (
    HyenaConfig,
    ImplicitFilter,
    Mixer,
    ModalFilter,
    ParameterSpec,
    Projections,
    StateCache,
    cached_ops,
)
from ssm_megatron.mixers.parameters import constant, uniform
from ssm_megatron.parallel import ContextParallel
from support import released_gru
from support.compiler import Whole, fresh_compiler  # noqa: F401
from support.mixers import VARIANTS, build, randomized
from support.problems import assert_agree, relative_error
from support.ranks import run_ranks


@dataclass(frozen=True)
class NestedConfig:
    with_buffer: bool = False

    def check(self, hidden_size):
        pass

    def tensor_parallel_obstacle(self, hidden_size, ranks):
        return None


class Nested(Mixer, settings=NestedConfig):
    """It keeps its dynamics in one of torch's modules, and leaves a norm's values to the norm."""

    def build(self, projections):
        self.in_proj, self.norm = projections.column(16, 16, False), nn.LayerNorm(16)
        self.poles = nn.ParameterDict({"rates": nn.Parameter(torch.empty(16, 3))})
        if self.settings.with_buffer:
            self.register_buffer("scale", torch.ones(16))
        self.out_proj = projections.row(16, 16, False)

    def parameter_specs(self, projections):
        specs = dict.fromkeys(["in_proj.weight", "out_proj.weight"], ParameterSpec(None, uniform(0.3)))
        specs |= {"norm.weight": ParameterSpec(None, None), "norm.bias": ParameterSpec(None, constant(0.5))}
        return specs | {"poles.rates": ParameterSpec(None, uniform(2), dynamics=True)}

    def mix(self, hidden, **sequence):
        x, rates = self.norm(self.in_proj(hidden)).transpose(0, 1), self.poles["rates"]
        return self.out_proj(cached_ops.modal_conv(x, -rates.exp(), rates, **sequence).transpose(0, 1))


BUILT_IN = ["mamba2", "mamba1-jamba", "hyena-complex", "hyena-truncated", "hyena-medium", "hyena-implicit"]
KINDS = {name: VARIANTS[name] for name in [*BUILT_IN, "mamba2-groups-and-biases", "hyena-short", "gated-delta-kimi"]}
KINDS |= {"released": released_gru.MinGruConfig(), "nested": NestedConfig()}


@pytest.fixture(params=[*KINDS, "example"])
def settings(request, monkeypatch):
    if request.param in KINDS:
        yield KINDS[request.param]
        return
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples/min_gru/src")
    yield __import__("min_gru").MinGruConfig()
    del sys.modules["min_gru"]  # other tests install it


def tokens(*shape):
    return torch.randn(*(shape or (9, 2)), 16, generator=torch.Generator().manual_seed(0))


def exempt(module):
    return {name for name, parameter in module.named_parameters() if getattr(parameter, "_no_weight_decay", False)}


def declared_dynamics(mixer):
    return {key for key, spec in mixer.specs.items() if spec.dynamics}


def assert_same_values(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def pickled(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_whole_and_independent(settings, duplicate):
    mixer = randomized(build(settings, seed=3))
    twin, before = duplicate(nn.Sequential(mixer))[0], mixer(tokens())
    assert torch.equal(twin(tokens()), before)
    assert exempt(twin) == declared_dynamics(mixer)
    assert twin.cache_key != mixer.cache_key
    for module in twin.modules():
        getattr(module, "reset_parameters", lambda: None)()
    assert_same_values(twin, build(settings, seed=3))
    assert torch.equal(mixer(tokens()), before)


def test_a_part_copied_alone_is_a_plain_linear_layer():
    mixer = build(KINDS["mamba2"])
    before, alone = copy.deepcopy(mixer), pickled(mixer.out_proj)
    alone.reset_parameters()
    assert type(alone) is nn.Linear and alone.weight.std() > 3 * mixer.out_proj.weight.std()
    assert_same_values(mixer, before)


def test_weights_are_freed_without_the_collector():
    gc.disable()
    try:
        weight = weakref.ref(build(KINDS["mamba2"]).in_proj.weight)
        assert weight() is None
    finally:
        gc.enable()


def test_functional_call(settings):
    mixer, other = build(settings), randomized(build(settings))
    values = {name: parameter * 1 for name, parameter in other.named_parameters()}
    found, expected = torch.func.functional_call(mixer, values, tokens()), other(tokens())
    assert torch.equal(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), list(other.parameters())) for y in (found, expected)))


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.down, self.base_layer = nn.Linear(base.in_features, 2, bias=False), base
        self.up = nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base_layer(x) + self.up(self.down(x))


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def _low_rank(linear):
    wrapper = LowRank(linear)
    return wrapper, linear.weight + wrapper.up.weight @ wrapper.down.weight


def _replaced(linear):
    new = nn.Linear(linear.in_features, linear.out_features, bias=False)
    new.bias = linear.bias
    return nn.Sequential(new), new.weight


def _hooked(linear):
    linear.register_forward_pre_hook(lambda module, inputs: 2 * inputs[0])
    return linear, 2 * linear.weight


def _parametrized(linear):
    return parametrize.register_parametrization(linear, "weight", Doubled()), linear.weight


def _weight_normed(linear):
    weight_norm(linear).parametrizations.weight.original0.mul_(2)
    return linear, linear.weight


def _pruned(linear):
    return prune.l1_unstructured(linear, "weight", 0.5), linear.weight


@pytest.mark.parametrize("change", [_low_rank, _replaced, _hooked, _parametrized, _weight_normed, _pruned])
def test_changed_projections_are_called(settings, change):
    mixer, merged = randomized(build(settings)), randomized(build(settings))
    with torch.no_grad():
        for name, child in list(mixer.named_children()):
            if isinstance(child, nn.Linear):
                changed, weight = change(child)
                setattr(mixer, name, changed)
                merged.get_submodule(name).weight.copy_(weight)
    mixer = copy.deepcopy(mixer).double()
    output = mixer(tokens().double())
    assert_agree({"y": output}, {"y": merged.double()(tokens().double())}, 1e-5)
    assert all(gradient.any() for gradient in torch.autograd.grad(output.square().sum(), list(mixer.parameters())))
    assert exempt(mixer) == declared_dynamics(merged)


def test_wrapped_and_parametrized_dynamics_stay_wide_and_exempt():
    mamba, hyena = build(KINDS["mamba2"]), build(KINDS["hyena-complex"])
    parametrize.register_parametrization(mamba, "A_log", Doubled())
    hyena.filter = nn.ModuleDict({"inner": hyena.filter})
    model = copy.deepcopy(nn.Sequential(mamba, hyena)).bfloat16()
    wide = {name for name, parameter in model.named_parameters() if parameter.dtype == torch.float32}
    assert wide == exempt(model) > {"0.parametrizations.A_log.original", "1.filter.inner.angles"}


def _reset_parents_first(model):
    for module in model.modules():
        getattr(module, "reset_parameters", lambda: None)()


def _reset_children_first(model):
    model.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())


def _reset_mixers(model):
    for mixer in model:
        mixer.reset_parameters()


@pytest.mark.parametrize(
    ("reset", "seed"),
    [(_reset_mixers, None), (_reset_parents_first, None), (_reset_parents_first, 5), (_reset_children_first, 5)],
)
def test_the_meta_device_gives_the_values_of_direct_construction(settings, reset, seed):
    def two_layers():
        torch.manual_seed(1)
        return nn.Sequential(*(build(settings, seed=seed, name=name) for name in "ab"))

    direct = two_layers()
    with torch.device("meta"):
        model = two_layers()
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().fill_(torch.nan)
    reset(model)
    assert_same_values(model, direct)
    assert exempt(model) == exempt(direct)


def test_a_reset_reaches_a_wrapped_projection_and_leaves_the_wrapper():
    mixer = randomized(build(KINDS["mamba2"], seed=0))
    mixer.in_proj = LowRank(mixer.in_proj)
    nn.init.zeros_(mixer.in_proj.up.weight)
    mixer.reset_parameters()
    assert torch.equal(mixer(tokens()), build(KINDS["mamba2"], seed=0)(tokens()))


def test_a_reset_that_would_leave_a_value_out_raises():
    with pytest.raises(RuntimeError, match="only `build` knows the value of scale"):
        build(NestedConfig(with_buffer=True)).reset_parameters()
    weight_norm((mixer := build(KINDS["mamba2"])).out_proj)
    with pytest.raises(RuntimeError, match=r"out_proj\.weight is no longer a plain parameter"):
        mixer.reset_parameters()


def test_loading_by_assignment_keeps_the_marks(settings):
    source = randomized(build(settings))
    with torch.device("meta"):
        mixer = build(settings)
    mixer.load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(mixer(tokens()), source(tokens()))
    assert [vars(parameter) for parameter in mixer.parameters()] == [vars(p) for p in source.parameters()]


def test_any_way_to_16_bits_leaves_the_dynamics_in_float32(settings):
    torch.set_default_dtype(torch.bfloat16)
    try:
        by_default = build(settings, seed=0)
    finally:
        torch.set_default_dtype(torch.float32)
    cast = build(settings, seed=0).double().to(torch.bfloat16)
    assert {name for name, p in cast.named_parameters() if p.dtype == torch.float32} == declared_dynamics(cast)
    assert_same_values(by_default, cast)


@pytest.mark.parametrize(
    "settings",
    [
        HyenaConfig(modal=ModalFilter(complex=True)),
        HyenaConfig(modal=ModalFilter(complex=True, truncate=256)),
        HyenaConfig(filter="implicit", implicit=ImplicitFilter(taps=512)),
    ],
)
def test_a_filter_is_worked_out_in_float32(settings):
    """Under autocast, and from values that were rounded outside."""
    inner, x = build(settings, seed=0).filter, tokens(1, 512)
    rounded = {name: parameter.bfloat16() for name, parameter in inner.named_parameters()}
    inner.load_state_dict(rounded)
    with torch.autocast("cpu"):
        under_autocast = inner(x)
    assert relative_error(under_autocast, inner(x)) < 1e-6
    with pytest.warns(match="angles were rounded") if settings.filter == "modal" else contextlib.nullcontext():
        assert relative_error(torch.func.functional_call(inner, rounded, x), inner(x)) < 1e-6


def test_batch_first(settings):
    plain, swapped = randomized(build(settings)), randomized(build(settings, batch_first=True))
    rows = tokens(5, 5)  # no shape could tell the two orders apart
    alone = torch.stack([plain(row) for row in rows])
    assert swapped(rows).is_contiguous() and torch.equal(swapped(rows[0]), alone[0])
    found = {"plain": swapped(rows), "cached": swapped(rows, cache=StateCache(5).batch(range(5), [5] * 5))}
    assert_agree(found, dict.fromkeys(found, alone), 1e-5)


MASK = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0], [0, 0, 0, 0, 0, 0], [1, 1, 1, 1, 1, 1]]).bool()


def test_padding_gives_zero_and_affects_nothing(settings):
    mixer, rows = randomized(build(settings, batch_first=True)), tokens(4, 6)
    rows[~MASK] = torch.nan
    padded = mixer(rows.requires_grad_(), mask=MASK)
    alone = torch.cat([mixer(row[kept]) for row, kept in zip(rows, MASK, strict=True) if kept.any()])
    assert not padded[~MASK].any()
    found, expected = (
        dict(enumerate([y, *torch.autograd.grad(y.square().sum(), [rows, *mixer.parameters()])]))
        for y in (padded[MASK], alone)
    )
    assert_agree(found, expected, 1e-4)

    mixer.batch_first = False
    others = {"length first": mixer(rows.transpose(0, 1), mask=MASK).transpose(0, 1)}
    others["flat"] = mixer(rows.flatten(0, 1), [0, 6, 12, 18, 24], mask=MASK.flatten()).view_as(rows)
    assert_agree(others, dict.fromkeys(others, padded), 1e-5)


def test_padded_prompts_go_on_from_a_cache(settings):
    mixer, cache, rows = randomized(build(settings, batch_first=True)), StateCache(4), tokens(4, 7)
    prompts = mixer(rows[:, :6], cache=cache.batch(range(4), MASK.sum(1)), mask=MASK)
    steps = mixer(rows[:, 6:], cache=cache.batch(range(4), [1] * 4))
    alone = [mixer(torch.cat([row[:6][kept], row[6:]]))[-1:] for row, kept in zip(rows, MASK, strict=True)]
    assert_agree({0: prompts, 1: steps}, {0: mixer(rows[:, :6], mask=MASK), 1: torch.stack(alone)}, 1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mask": MASK.long()}, "bool tensor that is True at real tokens, not torch.int64"),
        ({"mask": MASK.T}, r"\[batch, length\], here \[4, 6\], not \[6, 4\].*batch_first=True"),
        ({"mask": MASK.roll(1, 1)}, "padding"),
        ({"mask": MASK, "cache": StateCache(4).batch(range(4), [6] * 4)}, r"leaves rows of \[4, 3, 0, 6\]"),
    ],
)
def test_a_bad_mask_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        build(KINDS["mamba2"])(tokens(6, 4), **arguments)


@pytest.mark.slow
def test_a_wrapped_copy_compiles_whole_with_a_mask():
    mixer = randomized(build(KINDS["hyena-implicit"], batch_first=True))
    mixer.in_proj = LowRank(mixer.in_proj)
    whole = Whole(copy.deepcopy(mixer), backend="eager")
    for mask in (MASK, MASK.flip(0)):
        assert_agree({"y": whole(tokens(4, 6), mask=mask)}, {"y": mixer(tokens(4, 6), mask=mask)}, 1e-5)
    assert whole.compiled == [True, False]


def test_packed_rows_in_the_wrong_order_are_named():
    with pytest.raises(ValueError, match=r"\[1, 6, 16\] is read as \[length, batch, hidden\].*batch_first=True"):
        build(KINDS["mamba2"])(tokens(1, 6), [0, 2, 6])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "length"), [("mamba2", 41), ("mamba1-jamba", 43), ("hyena-complex", 47)])
def test_fake_tensors_leave_no_table_behind(name, length):
    """As in an estimate of memory. No other call has these boundaries, so this one is the first to need its tables."""
    mixer, hidden = randomized(build(KINDS[name])), tokens(length)
    with FakeTensorMode(allow_non_fake_inputs=True):
        mixer(hidden, [0, 17, length])
    alone = torch.cat([mixer(hidden[:17]), mixer(hidden[17:])])
    assert_agree({"y": mixer(hidden, [0, 17, length])}, {"y": alone}, 1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_an_exported_mixer_serves_other_lengths_and_masks():
    mixer, length = randomized(build(KINDS["mamba2"], batch_first=True)), torch.export.Dim("length", min=2)
    shapes = {"hidden": {1: length}, "mask": {1: length}}
    example = {"mask": torch.ones(4, 9).bool()}
    exported = torch.export.export(mixer, (tokens(4, 9),), example, dynamic_shapes=shapes).module()
    rows = tokens(4, 6).requires_grad_()
    found, expected = (
        {"y": (y := run(rows, mask=MASK)), "d": torch.autograd.grad(y.square().sum(), rows)[0]}
        for run in (exported, mixer)
    )
    assert_agree(found, expected, 1e-5)

    with pytest.raises(NotImplementedError, match=r"torch\.jit\.trace; use torch\.export"):
        torch.jit.trace(mixer, rows)
    mixer.forward = partial(mixer.forward, cache=StateCache(4).batch(range(4), [6] * 4))
    with pytest.raises(NotImplementedError, match="a call with a cache"):
        torch.export.export(mixer, (rows,))


def _with_groups():
    cp, rows = ContextParallel(dist.group.WORLD), tokens(4, 8)
    split = {"projections": Projections(group=dist.new_subgroups(1)[0])}
    for duplicate, options in [(pickled, {"cp": cp}), (pickled, split), (copy.deepcopy, split)]:
        with pytest.raises(TypeError, match=r"holds a process group.*state_dict"):
            duplicate(build(KINDS["mamba2"], **options))

    mask, along_time = torch.cat([MASK, MASK[:, -1:], MASK[:, -1:]], 1), partial(cp.shard, dim=0)
    whole, own = (randomized(build(KINDS["mamba2"], cp=group)) for group in (None, cp))
    hidden, own = rows.transpose(0, 1), copy.deepcopy(own)
    assert_agree({"y": own(along_time(hidden), mask=cp.shard(mask))}, {"y": along_time(whole(hidden, mask=mask))}, 1e-5)
    with pytest.raises(ValueError, match=r"was sharded along dim=1; use cp.shard\(x, dim=0\)"):
        own(cp.shard(hidden))
    own.batch_first = True
    assert_agree({"y": own(cp.shard(rows))}, {"y": along_time(whole(hidden)).transpose(0, 1)}, 1e-5)
    for batch_first in (own, partial(cached_ops.causal_conv, weight=torch.ones(16, 2), cp=cp)):
        with pytest.raises(ValueError, match=r"was sharded along dim=0; use cp.shard\(x, dim=1\)"):
            batch_first(along_time(rows))
    assert torch.equal(cp.shard(rows), cp.shard(rows, dim=-2))
    with pytest.raises(ValueError, match=r"divisible by 4, not 2. The sequence's axis is dim=1 of \[8, 2, 16\]"):
        cp.shard(tokens(8, 2))
    with pytest.raises(ValueError, match=r"\[8\] has no dim=1"):
        cp.shard(torch.arange(8))


@pytest.mark.slow
def test_with_process_groups():
    run_ranks(2, _with_groups)


def _sharded(mixer, each_part=False, **options):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = nn.Sequential(mixer)
    parts = [part for part in mixer.children() if each_part and not isinstance(part, nn.ParameterDict)]
    for module in (*parts, mixer, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32), **options)
    return model


def _step(model, hidden):
    model.zero_grad()
    (output := model(hidden)).float().square().mean().backward()
    return {"y": output} | {name: p.grad for name, p in model.named_parameters()}


def _whole(results):
    return {name: t.full_tensor() if hasattr(t, "full_tensor") else t for name, t in results.items()}


def _long_complex_filter():
    mixer = build(HyenaConfig(modal=ModalFilter(complex=True)), seed=0)
    model = _sharded(copy.deepcopy(mixer))
    return relative_error(model(tokens(2048, 1)), mixer(tokens(2048, 1)))


def _under_fsdp():
    for index, name in enumerate([*BUILT_IN, "released", "nested"]):
        direct = nn.Sequential(build(KINDS[name], seed=0))
        with torch.device("meta"):
            mixer = build(KINDS[name], seed=0)
        model = _sharded(mixer, each_part=index % 2)
        assert exempt(model) == exempt(direct) != set()
        _reset_parents_first(model.to_empty(device="cpu"))
        torch.testing.assert_close(_whole(model.state_dict()), dict(direct.state_dict()), rtol=0, atol=0)

        # FSDP2 must compute what the cast module does, whose dynamics are float32 too.
        for _ in range(2):
            direct.float().load_state_dict(_whole(model.state_dict()))
            expected = _step(direct.bfloat16(), tokens().bfloat16())
            found = _whole(_step(model, tokens()))
            assert torch.equal(found["y"], expected["y"]), name
            assert_agree(found, expected, 2**-8)
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.mul_(1.1)
        assert exempt(model) == exempt(direct)
    return _long_complex_filter()


@pytest.mark.slow
def test_fsdp2_with_mixed_precision():
    assert max(run_ranks(2, _under_fsdp)) < 0.02


def _masked_on_the_device():
    mixer = randomized(build(KINDS["mamba2"], batch_first=True, backend="torch"))
    expected, rows = mixer(tokens(4, 6), mask=MASK), tokens(4, 6).cuda()
    mixer = copy.deepcopy(mixer).cuda()
    found = {"host mask": mixer(rows, mask=MASK), "device mask": mixer(rows, mask=MASK.cuda())}
    found["cached"] = mixer(rows, cache=StateCache(4).batch(range(4), MASK.sum(1)), mask=MASK)
    assert_agree({name: y.cpu() for name, y in found.items()}, dict.fromkeys(found, expected), 1e-5)


@pytest.mark.slow
def test_a_mask_on_the_simulated_device():
    run_ranks(1, _masked_on_the_device, device="cuda")
