"""What the graft makes of stock models."""

import contextlib
import dataclasses
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from megatron.core import dist_checkpointing, parallel_state, utils
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.ssm.mamba_mixer import MambaMixer
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.spec_utils import build_module

import ssm_megatron_patches as patches
from ssm_megatron.mcore import build_model, grafted_spec, versions
from ssm_megatron.mcore.attention import CoreAttention
from ssm_megatron.mcore.graft.rewrite import Graft
from ssm_megatron.mcore.graft.stand_ins import EngineNorm, NormColumnParallelLinear
from ssm_megatron.mcore.options import StackOptions
from ssm_megatron.mixers import AttentionConfig, Mamba2Config, MlpConfig
from ssm_megatron.mixers.registry import BUILT_IN, LETTERS
from ssm_megatron.ops import Backend, NpuOptions
from ssm_megatron.parallel import ContextParallel
from ssm_megatron.settings.graft import graft_settings
from support.mixers import VARIANTS, build, randomized
from support.problems import assert_agree
from support.ranks import run_ranks
from support.stock import config_of, model_of, randomize, spec_with, start

pytestmark = pytest.mark.each_megatron

NEWER = pytest.mark.skipif(versions.VERSION.minor < 21, reason="needs megatron-core 0.21")
TOKENS = torch.randint(256, (1, 48), generator=torch.Generator().manual_seed(0))
BESIDE = {"side_by_side": {"mamba2": {"state_size": 4}, "attention": {"heads": 4, "rope_fraction": 1}}}
EDGES = torch.tensor([0, 8, 12, 48], dtype=torch.int32)


def on_one_rank(test):
    """Runs a test in a process with a job and Megatron's groups."""

    def in_job():
        run_ranks(1, _started, test.__name__)

    _BODIES[test.__name__] = test
    return in_job


_BODIES = {}


def _started(name):
    start()
    _BODIES[name]()


def _own_packed_tokens():
    batch, longest = {"tokens": TOKENS}, torch.tensor([36])
    if versions.VERSION.minor < 21:
        return utils.get_thd_batch_on_this_cp_rank(batch, EDGES, EDGES, longest)[0]["tokens"]
    batch |= {"cu_seqlens": EDGES[None], "cu_seqlens_padded": None}
    return utils.get_batch_on_this_cp_rank(batch, False, parallel_state.get_context_parallel_group())["tokens"]


def _packed_losses(cp, gpt):
    start(cp=cp)
    with patches.apply(layers={0: "hyena"} if gpt else {}, seed=1, **({} if gpt else BESIDE)):
        rope = {"position_embedding_type": "rope"}
        spec = get_gpt_layer_local_spec(normalization="RMSNorm")
        model = GPTModel(config_of(2), spec, 256, 48, **rope) if gpt else model_of("M*SYLP", model_options=rope)
        randomize(model)
        tokens = _own_packed_tokens()
        packing = PackedSeqParams("thd", EDGES, EDGES, max_seqlen_q=36, max_seqlen_kv=36)
        packed = model(tokens, None, None, labels=tokens, packed_seq_params=packing).detach()
        if cp > 1:
            positions = torch.arange(48)[None]
            context = ContextParallel(parallel_state.get_context_parallel_group(), "zigzag_per_document")
            return packed, context.shard(positions, EDGES)[0]
        alone = [model(document, None, None, labels=document) for document in TOKENS.split([8, 4, 36], 1)]
        torch.testing.assert_close(packed, torch.cat(alone, 1), rtol=1e-4, atol=1e-4)
        return packed


@pytest.mark.parametrize("gpt", [False, True])
def test_packing_needs_no_transformer_engine(gpt):
    (expected,) = run_ranks(1, _packed_losses, 1, gpt)
    for found, positions in run_ranks(2, _packed_losses, 2, gpt):
        torch.testing.assert_close(found, expected[:, positions], rtol=1e-4, atol=1e-4)


def _own_layouts(cp, mode):
    start(cp=cp)
    with patches.apply(**BESIDE):
        model = model_of("M*YP", linear_cp_layout="contiguous", linear_cp_mode=mode)
        randomize(model)
        tokens = TOKENS.chunk(cp, 1)[parallel_state.get_context_parallel_rank()]
        return model(tokens, None, None, labels=tokens).detach()


@NEWER
@pytest.mark.parametrize("mode", ["headwise", "chunkwise"])
def test_megatrons_contiguous_layout_is_followed(mode):
    found, (expected,) = run_ranks(2, _own_layouts, 2, mode), run_ranks(1, _own_layouts, 1, mode)
    torch.testing.assert_close(torch.cat(found, 1), expected, rtol=1e-4, atol=1e-4)


def _foreign_layers():
    start(cp=2)
    spec = spec_with({})
    spec.submodules.mamba_layer.submodules.mixer.module = type("ForkedMixer", (MambaMixer,), {})
    with patches.apply(context_layout="contiguous"), pytest.raises(ValueError, match="keeps its own ForkedMixer"):
        model_of("M", spec)
    arguments = SimpleNamespace(context_parallel_size=2, context_parallel_algo="ulysses_cp_algo")
    sys.modules["megatron.training.global_vars"] = SimpleNamespace(_GLOBAL_ARGS=arguments)
    with patches.apply(), pytest.raises(ValueError, match="give --context-parallel-algo ulysses_cp_algo"):
        model_of("M")
    with patches.apply(context_layout="contiguous", packed_context_layout="contiguous"):
        model = model_of("M*", model_options={"position_embedding_type": "rope"})
        assert model.decoder.layers[0].mixer.options.context_layout == "contiguous"
        packing = PackedSeqParams("thd", EDGES, EDGES, max_seqlen_q=36, max_seqlen_kv=36)
        with pytest.raises(ValueError, match="RoPE needs packed batches in the zigzag_per_document layout"):
            model(TOKENS[:, :24], None, None, packed_seq_params=packing)
        arguments.reset_attention_mask = True
        with pytest.raises(ValueError, match="no layer reads --reset-attention-mask"):
            model_of("M")


def test_no_layer_misreads_a_layout():
    run_ranks(2, _foreign_layers)


@on_one_rank
def test_settings_come_from_the_spec_then_the_config_then_ours():
    params = {"d_conv": 3, "expand": 1, "dt_min": 1e-5, "dt_max": 0.5, "A_init_range": (2, 3), "conv_init": 1e-3}
    with patches.apply(mamba2={"groups": 2, "dt_limit": (0.001, 0.1)}, flags=["--mamba-d-conv", "6"]):
        mixer = model_of("M", spec_with(params)).decoder.layers[0].mixer
    sizes = {"state_size": 6, "head_dim": 8, "groups": 2, "expand": 1, "conv_width": 6}
    assert mixer.settings == Mamba2Config(
        **sizes, dt_init_range=(1e-4, 0.5), A_init_range=(2, 3), dt_limit=(0.001, 0.1)
    )
    assert 0 < mixer.conv_parameters()[0].abs().max() <= 1e-3


@on_one_rank
def test_a_scripts_own_defaults_for_mindspeeds_flags_hold():
    with patches.apply(flags=["--mamba-d-conv", "3"]):
        with pytest.warns(patches.PatchWarning, match="without --mamba-expand"):
            assert model_of("M").decoder.layers[0].mixer.settings.expand == 2
        arguments = SimpleNamespace(mamba_expand=1, mamba_d_conv=4, mamba_d_ssm=None, seed=77)
        sys.modules["megatron.training.global_vars"] = SimpleNamespace(_GLOBAL_ARGS=arguments)
        mixer = model_of("M").decoder.layers[0].mixer
    assert (mixer.settings.expand, mixer.settings.conv_width, mixer.options.seed) == (1, 3, 77)
    with patches.apply(hyena={"conv_width": 2}), pytest.warns(patches.PatchWarning, match="no hyena layer"):
        model_of("M")
    with (
        tempfile.TemporaryDirectory() as fork,
        patches.apply(),
        pytest.raises(ValueError, match=f"{fork} on PYTHONPATH"),
    ):
        Path(fork, "megatron/core").mkdir(parents=True)
        sys.modules["megatron.training"] = SimpleNamespace(__file__=f"{fork}/megatron/training/__init__.py")
        model_of("M")


@on_one_rank
def test_a_model_built_on_the_meta_device_has_real_mixers():
    with patches.apply():
        expected = model_of("MSY").state_dict()
        with torch.device("meta"):
            found = model_of("MSY").state_dict()
    own = [key for key in expected if ".mixer." in key and expected[key] is not None]
    assert len(own) > 20 and all(torch.equal(found[key], expected[key]) for key in own)


@on_one_rank
def test_transformer_engines_empty_norm_state_may_be_absent():
    def entry(key, data):
        return dist_checkpointing.mapping.ShardedObject(key, data, (1,), (0,))

    with tempfile.TemporaryDirectory() as folder, patches.apply():
        weight = dist_checkpointing.ShardedTensor.from_rank_offsets("weight", torch.ones(2))
        dist_checkpointing.save({"weight": weight}, folder)
        absent = entry("final_norm._extra_state", torch.empty(0, dtype=torch.uint8))
        assert "state" not in dist_checkpointing.load({"weight": weight, "state": absent}, folder)


@on_one_rank
def test_projections_start_by_the_models_own_methods():
    methods = {"init_method": lambda w: w.data.uniform_(2, 3), "output_layer_init_method": lambda w: w.data.fill_(5)}
    with patches.apply():
        first, second = (layer.mixer for layer in model_of("MM", **methods).decoder.layers)
    assert first.in_proj.weight.min() >= 2
    assert first.out_proj.weight.eq(5).all()
    assert first.in_proj.layer_norm_weight.eq(1).all()
    assert not torch.equal(first.in_proj.weight, second.in_proj.weight)


@on_one_rank
def test_weight_decay_spares_the_dynamics():
    with patches.apply():
        model = model_of("SY")
        wrapped = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
        optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.1, weight_decay=0.1), [wrapped])
    OptimizerParamScheduler(optimizer, 0.1, 0.1, 0.1, 0, 1, "constant", 0.1, 0.1, 1, "constant")  # applies wd_mult
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    optimizer.step()
    moved = {name.split("mixer.")[-1] for name, p in model.named_parameters() if not torch.equal(p, before[name])}
    assert "in_proj.weight" in moved
    assert not moved & {"A_log", "filter.log_rates", "filter.residues"}


@on_one_rank
def test_full_recompute_is_not_ignored():
    for method, expected in (("uniform", [2, 2]), ("block", [2, 1])):
        with patches.apply():
            model = model_of("MM", recompute_granularity="full", recompute_method=method, recompute_num_layers=1)
        calls = []
        for layer in model.decoder.layers:
            layer.mixer.register_forward_pre_hook(lambda mixer, _, calls=calls: calls.append(mixer.layer_number))
        model(TOKENS, None, None, labels=TOKENS).sum().backward()
        assert [calls.count(1), calls.count(2)] == expected


@on_one_rank
def test_every_parameters_module_is_called():
    """Megatron's overlapped parameter gathering waits in a module's forward hook."""
    with patches.apply(mamba1={"inner_norms": "learned"}):
        model = model_of("MSY")
    waiting = {module for module in model.decoder.modules() if list(module.parameters(recurse=False))}
    for module in waiting:
        module.register_forward_pre_hook(lambda module, _: waiting.discard(module))
    model(TOKENS, None, None)
    assert not waiting


@on_one_rank
def test_moe_layers_of_the_stock_spec_train():
    with patches.apply():
        model = model_of("ME", num_moe_experts=2, moe_shared_expert_intermediate_size=8)
    model(TOKENS, None, None, labels=TOKENS).sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


@on_one_rank
def test_stand_ins_compute_what_they_replace():
    hidden, options = torch.randn(12, 2, 32), StackOptions("auto", None, 0, False)
    for normalization, centred in (("RMSNorm", False), ("RMSNorm", True), ("LayerNorm", False), ("LayerNorm", True)):
        config = config_of(1, normalization=normalization, layernorm_zero_centered_gamma=centred, layernorm_epsilon=0.1)
        fused = NormColumnParallelLinear(32, 8, config=config, init_method=config.init_method, options=options)
        assert fused.layer_norm_weight.eq(1 - centred).all()
        randomize(fused)
        gain, shift = fused.layer_norm_weight + centred, fused.layer_norm_bias
        values = hidden if shift is None else hidden - hidden.mean(-1, keepdim=True)
        normed = values * (values.square().mean(-1, keepdim=True) + 0.1).rsqrt() * gain + (
            0 if shift is None else shift
        )
        torch.testing.assert_close(fused(hidden)[0], normed @ fused.weight.T + fused.bias)
        assert [name for name, _ in fused.named_parameters()][-2:] == ["weight", "bias"]

    norm = EngineNorm(config_of(1), 32, options=options)
    assert "_extra_state" in norm.state_dict()
    norm.load_state_dict({"weight": torch.zeros(32)})
    norm.load_state_dict({"weight": torch.zeros(32), "_extra_state": torch.empty(0, dtype=torch.uint8)})

    config = config_of(1, num_query_groups=2, attention_dropout=0.5)
    common = {"config": config, "layer_number": 1, "attn_mask_type": AttnMaskType.causal, "attention_type": "self"}
    common |= {"softmax_scale": 0.7, "pg_collection": ProcessGroupCollection.use_mpu_process_groups()}
    ours = CoreAttention(options=options, **common)
    inputs = (torch.randn(12, 2, 4, 8), *torch.randn(2, 12, 2, 2, 8), None)
    expected = DotProductAttention(**common).eval()(*inputs)
    assert not torch.allclose(ours(*inputs), expected)
    assert_agree({"y": ours.eval()(*inputs)}, {"y": expected}, 1e-4)


@on_one_rank
def test_the_stock_spec_is_left_as_it_was():
    before = repr(versions.stock_stack_spec)
    with patches.apply(layers={1: "mamba1"}):
        model = model_of("M*-")
    assert type(model.decoder.layers[1].self_attention).__name__ == "MegatronMamba1"
    assert repr(versions.stock_stack_spec) == before


def test_no_letter_of_ours_means_another_layer_to_megatron():
    shared = {letter: LETTERS[letter] for letter in LETTERS.keys() & {*versions.STOCK_LETTERS, *"GKDCHW+|/"}}
    assert shared == {"M": "mamba2", "G": "gated_delta", "*": "attention", "-": "mlp", "E": "moe"}
    assert set("M*-EGKDCHW+|/" if versions.VERSION.minor >= 21 else "M*-E") == versions.STOCK_LETTERS


@on_one_rank
def test_every_mixer_can_be_grafted():
    """In place of a Mamba mixer and of attention. Each gets its input through the norm that the spec fuses."""
    kinds, hidden = [kind for kind in BUILT_IN.values() if kind.mixer], torch.randn(9, 2, 16)
    sections = {kind.name: next(s for s in VARIANTS.values() if type(s) is kind.settings) for kind in kinds}
    # Each kind twice. The first is named by its letter, unless that is one of Megatron's.
    first = {kind.name: kind.letter for kind in kinds if kind.letter not in (None, *versions.STOCK_LETTERS)}
    named = {i: kinds[i // 2].name for i in range(2 * len(kinds)) if i % 2 or kinds[i // 2].name not in first}
    with patches.apply(layers=named, **sections):
        layers = model_of("".join(first.get(kind.name, "M") + "*" for kind in kinds), hidden_size=16).decoder.layers
    for kind, of_mamba, of_attention in zip(kinds, layers[::2], layers[1::2], strict=True):
        plain, gain = randomized(build(sections[kind.name])), torch.randn(16)
        expected = plain(torch.nn.functional.rms_norm(hidden, [16], gain, 1e-5))
        for grafted in (of_mamba.mixer, of_attention.self_attention):
            names = {key: name for name, key in grafted.stored_as.items()}
            weights = {names.get(key, key): value for key, value in plain.state_dict().items()}
            assert not grafted.load_state_dict(weights | {"in_proj.layer_norm_weight": gain}, False).unexpected_keys
            assert_agree({kind.name: grafted(hidden)[0]}, {kind.name: expected}, 1e-4)


@on_one_rank
def test_an_unknown_name_builds_no_mixer():
    """Even where it gets past the check of the settings."""
    graft = dataclasses.replace(Graft.of(config_of(1), graft_settings()), layers={0: "mamba9"})
    spec = dataclasses.replace(spec_with({}), submodules=graft.rewritten(spec_with({}).submodules))
    with pytest.raises(ValueError, match="the layer kind 'mamba9' is not installed"):
        model_of("M", spec)


@on_one_rank
def test_a_spec_takes_the_patches_settings_over_its_own_wherever_it_is_built():
    spec = grafted_spec(backend="reference", seed=7, mamba2={"conv_width": 2, "groups": 2})
    config, groups = config_of(1), ProcessGroupCollection.use_mpu_process_groups()

    def mixer():
        return (
            build_module(spec, config, pg_collection=groups, **versions.all_mixers(config, range(config.num_layers)))
            .layers[0]
            .mixer
        )

    with patches.apply(mamba2={"conv_width": 3}, npu={"fft": True}):
        patched = mixer()
    assert (patched.settings.conv_width, patched.settings.groups) == (3, 2)
    assert patched.options.seed == 7
    script = SimpleNamespace(_GLOBAL_ARGS=SimpleNamespace(seed=1234))
    with patches.apply(), pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "megatron.training.global_vars", script)
        assert (mixer().options.seed, model_of("M").decoder.layers[0].mixer.options.seed) == (7, 1234)
    assert patched.backend == Backend("reference", NpuOptions(fft=True))
    assert (mixer().settings.conv_width, mixer().backend) == (2, Backend("reference"))


@on_one_rank
def test_our_own_models_neither_ignore_megatrons_attention_settings_nor_its_epsilon():
    def model(*layers, **options):
        return build_model(config_of(len(layers), **options), layers, vocab_size=256, sequence_length=48)

    found = model(AttentionConfig(heads=4), softmax_scale=9.0)(TOKENS, None, None)
    assert torch.equal(found, model(AttentionConfig(heads=4, scale=9.0))(TOKENS, None, None))
    assert not torch.equal(found, model(AttentionConfig(heads=4))(TOKENS, None, None))
    plain, windowed = AttentionConfig(heads=4), AttentionConfig(heads=4, window=5)
    found = model(plain, plain, window_size=(4, 0), window_attn_skip_freq=2)(TOKENS, None, None)
    assert torch.equal(found, model(windowed, plain)(TOKENS, None, None))
    assert not torch.equal(found, model(plain, plain)(TOKENS, None, None))
    decoder = model(Mamba2Config(head_dim=8), MlpConfig(), layernorm_epsilon=0.1).decoder
    assert {decoder.layers[0].norm.eps, decoder.layers[1].pre_mlp_layernorm.eps, decoder.final_norm.eps} == {0.1}


@on_one_rank
def test_what_cannot_be_served_is_refused():
    cases = [
        ({"layers": {2: "hyena"}}, lambda: model_of("M-"), "layer 2, but the model's are 0 to 1"),
        ({"layers": {1: "hyena"}}, lambda: model_of("M-"), "layer 1 cannot become hyena"),
        ({"layers": {0: "hyena"}}, lambda: model_of("S"), "different mixers for layer 0"),
        ({}, lambda: model_of("M", spec_with({"forked": 1})), "gives its Mamba mixer forked"),
        ({"mamba2": {"expand": 1}}, lambda: model_of("M", mamba_num_heads=8), "mamba_num_heads is 8"),
        ({}, lambda: model_of("*", window_size=(4, 1)), "does not take a window_size that reaches later"),
        (None, lambda: grafted_spec(layers={0: "hyena"}), "layers cannot be set in a spec"),
        (None, lambda: grafted_spec(dataclasses.replace(spec_with({}), module=dict)), "can be grafted, not one of"),
    ]
    if versions.VERSION.minor >= 21:
        cases += [
            ({}, lambda: model_of("M", mamba_training_ssm_states_dtype=torch.bfloat16), "the stock mixer's kernels"),
            ({"context_layout": "zigzag"}, lambda: model_of("M", linear_cp_layout="contiguous"), "linear_cp_layout"),
        ]
    for settings, make, message in cases:
        applied = contextlib.nullcontext() if settings is None else patches.apply(**settings)
        with applied, pytest.raises(ValueError, match=message):
            make()
