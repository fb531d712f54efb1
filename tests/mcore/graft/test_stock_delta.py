"""Our delta-rule mixer beside the stock GatedDeltaNet, which runs on Megatron's own torch kernels."""

import dataclasses
import sys

import pytest
import torch
import torch.nn.functional as F
from megatron.core import dist_checkpointing
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt import experimental_attention_variant_module_specs as variant_specs
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.ssm.gated_delta_net import GatedDeltaNet
from megatron.core.transformer.identity_op import IdentityOp

import ssm_megatron_patches as patches
from ssm_megatron.mcore import versions
from ssm_megatron.mixers import GatedDelta, GatedDeltaConfig, Hyena
from support.problems import assert_agree
from support.ranks import run_ranks
from support.runs import stored_tensors
from support.scripts import assert_same_figures, train
from support.stock import check_optimizer_state_moves, config_of, model_of, randomize, start

pytestmark = pytest.mark.each_megatron

IS_NEWER = versions.VERSION.minor >= 21
TOKENS = torch.randint(256, (2, 72), generator=torch.Generator().manual_seed(0))  # more than a chunk
SIZES = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 4, "linear_value_head_dim": 6}
DELTA = SIZES | {"activation_func": F.silu}
VARIANT = {"experimental_attention_variant": "gated_delta_net", "linear_attention_freq": [1, 0]}
TORCH_KERNELS = {"deterministic_mode": True} | ({"gdn_kernel_backend": "torch"} if IS_NEWER else {})


class StockMixer(GatedDeltaNet):
    """The graft leaves a fork's subclass alone."""

    def __init__(self, *arguments, **options):
        """Its torch kernels need no FLA, but for the older version's unit vectors."""
        home = vars(sys.modules[GatedDeltaNet.__init__.__module__])
        home |= {"HAVE_FLA": True, "l2norm": lambda x: x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()}
        super().__init__(*arguments, **options)
        home["HAVE_FLA"] = False


def gpt(module=GatedDeltaNet, params=None, stacked=False, out_norm=None, layers=2, **options):
    """A GatedDeltaNet layer and an attention layer, from Megatron's spec. Or two of the first, stored as one."""
    config = config_of(layers, **(DELTA | VARIANT | TORCH_KERNELS | options))
    block = variant_specs.get_transformer_block_with_experimental_attention_variant_spec(config)
    mixer = block.layer_specs[0].submodules.self_attention
    mixer.module, mixer.params = module, params or {}
    mixer.submodules.out_norm = out_norm or mixer.submodules.out_norm
    if stacked:
        config.linear_attention_freq = None
        if module is GatedDeltaNet:  # the graft must find it in the spec
            config.experimental_attention_variant = None
    return GPTModel(config, block.layer_specs[0] if stacked else block, 256, 72, position_embedding_type="none")


def hybrid(module=GatedDeltaNet):
    spec = versions.stock_stack_spec
    layer = spec.submodules.gdn_layer
    mixer = dataclasses.replace(layer.submodules.self_attention, module=module)
    layer = dataclasses.replace(layer, submodules=dataclasses.replace(layer.submodules, self_attention=mixer))
    spec = dataclasses.replace(spec, submodules=dataclasses.replace(spec.submodules, gdn_layer=layer))
    return model_of("G-", spec, **DELTA, **TORCH_KERNELS)


def mixer_of(model):
    return model.decoder.layers[0].self_attention


def losses(model, tokens=TOKENS, **options):
    return model(tokens, None, None, labels=tokens, **options)


def results(model):
    (found := losses(model)).sum().backward()
    return {"losses": found.detach()} | {name: p.grad for name, p in model.named_parameters()}


def in_job(body, *arguments, **sizes):
    start(**sizes)
    patches.apply()
    with torch.compiler.set_stance("force_eager"):
        return body(*arguments)


def _matches():
    for options in [
        {"qk_layernorm": True, "attention_output_gate": True, "num_moe_experts": 2, "layernorm_epsilon": 0.1},
        {"layernorm_zero_centered_gamma": True, "params": {"bias": True, "conv_bias": True}},
        {"normalization": "LayerNorm", "activation_func": F.gelu, "linear_conv_kernel_dim": 3},
        {"params": {"use_qk_l2norm": False}, "linear_key_head_dim": 1, "linear_num_key_heads": 1},
    ]:
        ours, stock = gpt(**options), gpt(StockMixer, **options)
        assert isinstance(mixer_of(ours), GatedDelta) and isinstance(mixer_of(stock), GatedDeltaNet)
        torch.testing.assert_close(mixer_of(ours).dt_bias, mixer_of(stock).dt_bias)
        assert torch.equal(mixer_of(ours).out_norm.weight, mixer_of(stock).out_norm.weight)
        randomize(stock)
        ours.load_state_dict(stock.state_dict())
        assert_agree(results(ours), results(stock), 1e-4)

    def described(model):
        """An optimizer's state follows all of these."""
        marks = [(getattr(p, "use_muon", True), getattr(p, "tensor_model_parallel", False)) for p in model.parameters()]
        return [(name, p.shape, p.dtype) for name, p in model.named_parameters()], marks

    narrow = {"bf16": True, "params_dtype": torch.bfloat16}
    assert described(gpt(**narrow)) == described(gpt(StockMixer, **narrow))


def test_parameters_outputs_and_gradients_match():
    run_ranks(1, in_job, _matches)


FORMS = {"gpt": gpt, "stacked": lambda module: gpt(module, stacked=True)} | ({"hybrid": hybrid} if IS_NEWER else {})


def _save_or_load(folder, saves):
    found = {}
    for form, build in FORMS.items():
        for writer, reader in ((GatedDeltaNet, StockMixer), (StockMixer, GatedDeltaNet)):
            model, place = build(writer if saves else reader), folder / form / writer.__name__
            assert isinstance(mixer_of(model), GatedDelta) == ((writer if saves else reader) is GatedDeltaNet)
            if saves:
                randomize(model)
                place.mkdir(parents=True, exist_ok=True)
                dist_checkpointing.save(model.sharded_state_dict(), place)
            else:
                state = dist_checkpointing.load(model.sharded_state_dict(), place, strict="raise_all")
                model.load_state_dict(state)
            found[str(place)] = losses(model).detach()
    return found


def _on_two_ranks(folder):
    return in_job(_save_or_load, folder, True, tp=2)


@pytest.mark.slow
def test_checkpoints_move_in_both_directions_and_to_another_layout(tmp_path):
    expected = run_ranks(2, _on_two_ranks, tmp_path)[0]
    assert_agree(run_ranks(1, in_job, _save_or_load, tmp_path, False)[0], expected, 1e-5)
    for form in FORMS:
        ours, stock = (stored_tensors(tmp_path / form / writer) for writer in ("GatedDeltaNet", "StockMixer"))
        torch.testing.assert_close(ours, stock, rtol=0, atol=0)
    assert stored_tensors(tmp_path / "stacked/GatedDeltaNet")[
        "decoder.layers.self_attention.in_proj.weight.alpha"
    ].shape == (2, 4, 32)


def _move_optimizer_state(folder, form):
    for modules in ((StockMixer, GatedDeltaNet), (GatedDeltaNet, StockMixer)):
        writer, reader = (gpt(module, bf16=True, params_dtype=torch.bfloat16) for module in modules)
        check_optimizer_state_moves(writer, reader, folder / modules[0].__name__, form)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["dp_reshardable", "fully_reshardable"])
@pytest.mark.thorough("fully_reshardable")
def test_optimizer_state_moves_in_both_directions(form, tmp_path):
    run_ranks(1, in_job, _move_optimizer_state, tmp_path, form)


@pytest.mark.slow
def test_a_script_may_have_more_ranks_than_key_heads():
    flags = "--experimental-attention-variant gated_delta_net --linear-attention-freq 4 --swiglu --train-iters 3"
    assert_same_figures(train(f"{flags} --sequence-parallel", tp=2, cp=2), train(flags))


def _more_than_stock():
    model = gpt(linear_attention_freq=[1, 1])
    randomize(model)
    tokens, edges = TOKENS[:1, :12], torch.tensor([0, 5, 12], dtype=torch.int32)
    packed = losses(model, tokens, packed_seq_params=PackedSeqParams("thd", edges, edges))
    assert_agree({"y": packed}, {"y": torch.cat([losses(model, part) for part in tokens.split([5, 7], 1)], 1)}, 1e-5)

    mixer, hidden, context = mixer_of(model), torch.randn(6, 2, 32), StaticInferenceContext(2, 6)
    prompt = mixer(hidden[:5], None, inference_context=context)[0]
    context.sequence_len_offset = 5
    decoded = torch.cat([prompt, mixer(hidden[5:], None, inference_context=context)[0]])
    assert_agree({"y": decoded}, {"y": mixer(hidden, None)[0]}, 1e-5)

    for module in ("gdn", "gdn_norm_out") if IS_NEWER else ():
        kept, recomputing = gpt(), gpt(recompute_granularity="selective", recompute_modules=[module])
        recomputing.load_state_dict(kept.state_dict())
        calls = []
        mixer_of(recomputing).conv1d.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        assert_agree(results(recomputing), results(kept), 1e-6)
        assert len(calls) == 2


def test_packing_decoding_and_recomputing():
    run_ranks(1, in_job, _more_than_stock)


def _settings():
    start()
    with pytest.raises(AssertionError, match="must be a multiple of"):  # without the graft, Megatron's limits hold
        config_of(2, tensor_model_parallel_size=4, **DELTA, **VARIANT)
    own = {"decay": "channel", "conv_width": 2}
    patches.apply(gated_delta=own, layers={0: "gated_delta", 1: "gated_delta", 2: "hyena"})
    options = {"layernorm_zero_centered_gamma": True, "linear_attention_freq": [1, 0, 1]}
    model = gpt(params={"A_init_range": (2, 3), "conv_init": 1e-3}, layers=3, **options)
    stock, swapped, other = (layer.self_attention for layer in model.decoder.layers)
    sizes = {"key_heads": 2, "value_heads": 4, "key_head_dim": 4, "value_head_dim": 6, "norm_eps": 1e-5}
    assert swapped.settings == GatedDeltaConfig(**sizes, **own) and isinstance(other, Hyena)
    assert dataclasses.replace(stock.settings, dt_init_range=(0.001, 0.1), A_init_range=(1, 16)) == swapped.settings
    assert 2 <= stock.A_log.exp().min() < stock.A_log.exp().max() <= 3 and 0 < stock.conv1d.weight.abs().max() <= 1e-3
    assert stock.out_norm.weight.eq(0).all() and swapped.out_norm.weight.eq(1).all()
    if IS_NEWER:
        layers = model_of("G*G", linear_cp_layout="contiguous", **DELTA).decoder.layers
        assert [layer.self_attention.options.context_layout for layer in layers] == ["contiguous", None, "contiguous"]


def test_settings_come_from_the_spec_then_the_config_then_ours():
    run_ranks(1, _settings)


def _edges_and_refusals():
    assert mixer_of(gpt(params={"A_init_range": (0, 0)})).A_log.isfinite().all()
    layer = model_of("G", **DELTA).decoder.layers[0]
    assert (layer.self_attention if IS_NEWER else layer.mixer).settings.value_head_dim == 6

    cases = [({"params": {"forked": 1}}, "gives its GatedDeltaNet forked"), ({"out_norm": IdentityOp}, "as out_norm")]
    if IS_NEWER:
        cases.append(({"gdn_gated_output_norm_fusion": True}, "is for the stock mixer's kernels"))
    for options, message in cases:
        with pytest.raises(ValueError, match=message):
            gpt(**options)


def test_the_letter_and_what_cannot_be_served():
    run_ranks(1, in_job, _edges_and_refusals)


def _forked_under_context_parallelism():
    start(cp=2)
    patches.apply()
    with pytest.raises(ValueError, match="keeps its own StockMixer, which has no context parallelism"):
        gpt(StockMixer)


@pytest.mark.skipif(IS_NEWER, reason="its GatedDeltaNet has context parallelism")
def test_a_forked_mixer_keeps_megatrons_limits():
    run_ranks(2, _forked_under_context_parallelism)
