"""The modules and the language model, beside those of mamba-ssm and transformers."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn, randn

from ssm_megatron.dropins import attention, blocks, generation, mamba, model
from ssm_megatron.dropins.inference import InferenceParams
from ssm_megatron.ops import Backend, dispatch
from support.problems import assert_agree
from support.ranks import run_ranks

pytestmark = pytest.mark.slow  # importing the original takes seconds
SMALL = {"d_state": 4, "headdim": 4, "use_mem_eff_path": False, "chunk_size": 4}
MIXERS = {
    "mamba1": ("Mamba", {"d_state": 4}),
    "mamba1, other options": ("Mamba", {"dt_rank": 3, "dt_init": "constant", "dt_init_floor": 0.01, "bias": True}),
    "mamba2": ("Mamba2", SMALL | {"ngroups": 2}),
    "mamba2, MLP": ("Mamba2", SMALL | {"d_ssm": 8, "norm_before_gate": True, "conv_init": 0.1, "bias": True}),
    "mamba2, no norm": ("Mamba2", SMALL | {"rmsnorm": False, "conv_bias": False, "d_conv": 2}),
    "mamba2, limit": ("Mamba2", SMALL | {"D_has_hdim": True, "dt_limit": (0.4, 0.9)}),
    "attention": ("MHA", {"num_heads": 4, "num_heads_kv": 2, "causal": True, "softmax_scale": 0.3}),
    "attention, MLP": ("MHA", {"num_heads": 2, "head_dim": 6, "mlp_dim": 1, "d_conv": 3, "causal": True}),
}
OURS = {"Mamba": mamba.Mamba, "Mamba2": mamba.Mamba2, "MHA": attention.MHA}
HYBRID = {"n_layer": 2, "d_intermediate": 8, "ssm_cfg": SMALL | {"layer": "Mamba2"}, "attn_layer_idx": [1]}
HYBRID["attn_cfg"] = {"num_heads": 2, "causal": True}
MODELS = {
    "mamba1": {},
    "hybrid": HYBRID,
    "unfused LayerNorm": HYBRID | {"rms_norm": False, "fused_add_norm": False, "tie_embeddings": False},
    "fused LayerNorm": {"rms_norm": False, "ssm_cfg": {"bias": True}},
}


def randomised(module):
    for name, parameter in module.named_parameters():
        nn.init.normal_(parameter, -2 if "A_log" in name else 0, 0.5)
    return module


def twins(ours, theirs):
    """Both start alike from one seed. They are returned with the same random parameters."""
    built = []
    for build in ours, theirs:
        torch.manual_seed(1)
        built.append(build())
    described = [[(key, p.dtype, vars(p)) for key, p in module.named_parameters()] for module in built]
    assert described[0] == described[1]
    torch.testing.assert_close(*(module.state_dict() for module in built))
    built[0].load_state_dict(randomised(built[1]).state_dict())
    return built


def mixers(original, case):
    name, options = MIXERS[case]
    kinds = OURS[name], getattr(original.mixer_seq_simple, name)
    return twins(*(partial(kind, 8, **options, layer_idx=0) for kind in kinds))


def models(original, case):
    settings = {"d_model": 8, "n_layer": 1, "vocab_size": 13} | MODELS[case]
    return twins(*(partial(m.MambaLMHeadModel, m.MambaConfig(**settings)) for m in (model, original.mixer_seq_simple)))


def our_model(case, **placed):
    config = model.MambaConfig(**{"d_model": 8, "n_layer": 1, "vocab_size": 13} | MODELS[case])
    return randomised(model.MambaLMHeadModel(config, **placed))


def trained(module, inputs, **options):
    output = module(inputs, **options)
    output = getattr(output, "logits", output)
    names, parameters = zip(*module.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(output.sin().sum(), parameters), strict=True)) | {"output": output}


def in_pieces(mixer, x, lengths, params=None):
    params, outputs = params or InferenceParams(x.shape[1], len(x)), []
    for piece in x.split(lengths, 1):
        outputs.append(mixer(piece, inference_params=params))
        params.seqlen_offset += piece.shape[1]
    return torch.cat(outputs, 1), params.key_value_memory_dict[0]


@pytest.mark.parametrize("case", MIXERS)
def test_a_mixer_starts_trains_and_decodes_as_the_original(original, case):
    (ours, theirs), x = mixers(original, case), randn(2, 9, 8)
    expected = trained(theirs, x)
    assert_agree(trained(ours, x), expected, 1e-4)
    for mode in torch.no_grad, torch.enable_grad:
        with mode():
            assert_agree({0: in_pieces(ours, x, [2, 1, 1, 4, 1])[0]}, {0: expected["output"]}, 1e-4)
    layouts = [
        [s if s is None else (s.shape, s.dtype) for s in m.allocate_inference_cache(2, 9)] for m in (ours, theirs)
    ]
    assert layouts[0] == layouts[1]


@pytest.mark.parametrize("case", ["mamba1", "mamba2", "mamba2, MLP", "mamba2, no norm"])
@torch.no_grad()
def test_the_states_are_those_that_the_originals_steps_leave(original, case):
    (ours, theirs), x = mixers(original, case), randn(2, 7, 8)
    expected = theirs.allocate_inference_cache(2, 7)
    for token in x.split(1, 1):
        theirs.step(token, *expected)
    for lengths in [7], [1, 1, 4, 1]:
        assert_agree(dict(enumerate(in_pieces(ours, x, lengths)[1])), dict(enumerate(expected)), 1e-4)


@pytest.mark.parametrize("kind", [mamba.Mamba, partial(mamba.Mamba2, **SMALL), partial(attention.MHA, num_heads=2)])
def test_a_continued_sequence_has_the_gradients_of_its_new_tokens(kind):
    mixer, x, params = randomised(kind(8, layer_idx=0)), randn(2, 4, 8, requires_grad=True), InferenceParams(4, 2, 0, 1)
    in_pieces(mixer, x[:, :3], [3], params)
    outputs = mixer(x[:, 3:], inference_params=params), mixer(x)[:, 3:]
    assert_agree(*({0: torch.autograd.grad(y.sin().sum(), x)[0][:, 3]} for y in outputs), 1e-4)
    assert not params.key_value_memory_dict[0][0][0].any()  # the row before batch_size_offset


@torch.no_grad()
def test_packed_documents_each_leave_their_own_states():
    mixer, x, lengths = randomised(mamba.Mamba2(8, **SMALL, layer_idx=0)), randn(1, 9, 8), [6, 1, 2]
    seq_idx, edges = torch.arange(3).repeat_interleave(torch.tensor(lengths))[None], torch.tensor([0, 6, 7, 9])
    outputs, states = zip(*(in_pieces(mixer, part, part.shape[1]) for part in x.split(lengths, 1)), strict=True)
    expected = dict(enumerate(map(torch.cat, zip(*states, strict=True))))
    for cu_seqlens, rows in (edges, slice(None)), (None, slice(2, 3)):
        y = mixer(x[0], 9, seq_idx, cu_seqlens, params := InferenceParams(9, 3))
        found = dict(enumerate(params.key_value_memory_dict[0])) | {"y": y}
        assert_agree(
            found, {key: value[rows] for key, value in expected.items()} | {"y": torch.cat(outputs, 1)[0]}, 1e-4
        )


@pytest.mark.parametrize("interleaved", [False, True])
@torch.no_grad()
def test_rotary_attention(original, interleaved):
    """The original takes its rotation from flash-attn, so here it gets one by complex numbers."""

    def turned(x):
        turns = torch.exp(1j * torch.arange(6)[:, None, None] * 50 ** -(torch.arange(2) / 2))
        first, second = ([0, 2], [1, 3]) if interleaved else ([0, 1], [2, 3])
        pairs, x = torch.complex(x[..., first], x[..., second]) * turns, x.clone()
        x[..., first], x[..., second] = pairs.real, pairs.imag
        return x

    options, x = {"num_heads": 2, "head_dim": 6, "causal": True, "layer_idx": 0}, randn(2, 6, 8)
    rotary = {"rotary_emb_dim": 4, "rotary_emb_base": 50.0, "rotary_emb_interleaved": interleaved}
    ours, theirs = twins(partial(attention.MHA, 8, **options, **rotary), partial(original.mha.MHA, 8, **options))
    theirs.rotary_emb_dim = 4
    theirs.rotary_emb = lambda q, kv, **_: (turned(q), torch.stack([turned(kv[:, :, 0]), kv[:, :, 1]], 2))
    expected, params = theirs(x), InferenceParams(8, 2)
    assert_agree({0: ours(x), 1: in_pieces(ours, x, [3, 1, 2], params)[0]}, {0: expected, 1: expected}, 1e-5)
    params.lengths_per_sample = torch.tensor([2, 4])
    assert_agree({0: ours(x[[0, 1], [2, 4], None], params)}, {0: expected[[0, 1], [2, 4], None]}, 1e-5)


@pytest.mark.parametrize("case", MODELS)
def test_the_language_model_starts_and_trains_as_the_original(original, case):
    (ours, theirs), tokens = models(original, case), torch.randint(13, (2, 7))
    assert_agree(trained(ours, tokens), trained(theirs, tokens), 1e-4)
    output = ours.generate(tokens, 11, return_dict_in_generate=True, output_scores=True)
    expected = theirs(output["sequences"][:, :-1].clone(), num_last_tokens=4).logits
    assert_agree({0: torch.stack(output.scores, 1)}, {0: expected}, 1e-4)
    assert torch.equal(output.sequences, torch.cat([tokens, expected.argmax(-1)], 1))


class Streamed(list):
    put = list.append

    def end(self):
        self.append(torch.zeros(()))


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 5, "top_p": 0.8, "temperature": 2.0},
        {"top_k": 0, "top_p": 0.7, "vocab_size": 9},
        {"repetition_penalty": 3.0},
        {"teacher_outputs": torch.arange(7).expand(2, -1), "eos_token_id": 5},
        {"max_length": 2},
    ],
)
def test_generate_draws_the_originals_tokens(original, options):
    pair, tokens, results = models(original, "mamba1"), torch.randint(13, (2, 3)), []
    for each in pair:
        torch.manual_seed(2)
        results.append((each.generate(tokens, **{"max_length": 12} | options, streamer=(seen := Streamed())), seen))
    torch.testing.assert_close(*results)


def test_min_p_is_a_fraction_of_the_best_chance():
    logits = torch.tensor([0.1, 0.5, 0.16, 0.24]).log().expand(200, -1)
    assert generation.sample(logits, top_k=0, min_p=0.3).unique().tolist() == [1, 2, 3]


def test_each_opens_what_the_other_saved(original, tmp_path):
    ours, theirs = models(original, "hybrid")
    for saver, opener in (ours, theirs), (theirs, ours):
        randomised(saver).save_pretrained(tmp_path / "model")
        opened = type(opener).from_pretrained(str(tmp_path / "model"))
        torch.testing.assert_close(opened.state_dict(), saver.state_dict(), rtol=0, atol=0)
        assert vars(opened.config) == vars(saver.config) and opened.lm_head.weight is opened.backbone.embedding.weight


def test_a_failed_save_keeps_the_earlier_model(tmp_path):
    (saved := our_model("mamba1")).save_pretrained(tmp_path)
    (other := our_model("hybrid")).register_state_dict_post_hook(lambda _, state, *__: state.update(bad=lambda: None))
    with pytest.raises((pickle.PicklingError, AttributeError)):
        other.save_pretrained(tmp_path)
    opened = model.MambaLMHeadModel.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert torch.equal(opened.backbone.layers[0].mixer.A_log, saved.backbone.layers[0].mixer.A_log)
    assert opened.lm_head.weight.dtype == torch.bfloat16 and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("family", ["Mamba", "Mamba2"])
def test_the_language_model_is_that_of_transformers(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 16, "hidden_size": 8, "state_size": 4, "num_hidden_layers": 2, "eos_token_id": None}
    sizes |= {"num_heads": 4, "head_dim": 4, "n_groups": 1, "chunk_size": 4} if family == "Mamba2" else {}
    config = getattr(transformers, f"{family}Config")(**sizes, tie_word_embeddings=False)
    theirs, tokens = (
        randomised(getattr(transformers, f"{family}ForCausalLM")(config)).eval(),
        torch.randint(1, 16, (2, 5)),
    )
    mixer = SMALL | {"layer": "Mamba2"} if family == "Mamba2" else {"d_state": 4}
    ours = model.MambaLMHeadModel(model.MambaConfig(8, 0, 2, 16, mixer, tie_embeddings=False))
    ours.load_state_dict({key.replace("embeddings", "embedding"): value for key, value in theirs.state_dict().items()})
    expected = {key.replace("embeddings", "embedding"): value for key, value in trained(theirs, tokens).items()}
    assert_agree(trained(ours, tokens), expected, 1e-4)
    assert torch.equal(ours.generate(tokens, 9), theirs.generate(tokens, max_length=9, do_sample=False))


@pytest.mark.parametrize("case", ["mamba1", "hybrid"])
def test_a_model_runs_in_16_bits_and_survives_copying_and_the_meta_device(case):
    whole, tokens = our_model(case), torch.randint(13, (2, 7))
    expected, narrow = whole(tokens).logits, pickle.loads(pickle.dumps(copy.deepcopy(whole))).half()
    with torch.autocast("cpu", torch.float16):
        mixed = whole(tokens).logits
        assert whole.generate(tokens, 10).shape == narrow.generate(tokens, 10).shape == (2, 10)
    assert_agree({0: narrow(tokens).logits, 1: mixed}, {0: expected, 1: expected}, 4e-3)
    with torch.device("meta"):
        assert all(parameter.is_meta for parameter in our_model(case).parameters())


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton takes CPU tensors only in its interpreter")
@pytest.mark.parametrize("case", ["mamba1", "hybrid"])
def test_the_triton_kernels_take_the_modules_layouts(case, request):
    language_model, tokens = our_model(case), torch.randint(13, (2, 3))

    def results():
        scores = language_model.generate(tokens, 6, return_dict_in_generate=True, output_scores=True).scores
        return trained(language_model, tokens) | {"scores": torch.stack(scores)}

    expected = results()
    request.addfinalizer(partial(dispatch.set_default, dispatch.set_default(Backend("triton"))))
    assert_agree(results(), expected, 1e-4)


def on_both_devices():
    results = []
    for case in "mamba1", "hybrid":
        torch.manual_seed(0)
        on_cpu, on_device, tokens = our_model(case), our_model(case, device="cuda"), torch.randint(13, (2, 5))
        on_device.load_state_dict(on_cpu.state_dict())
        pairs = (on_cpu, tokens), (on_device, tokens.cuda())
        results.append([trained(m, ids) | {"generated": m.generate(ids, 8).float()} for m, ids in pairs])
    return results


def test_models_train_and_generate_on_a_simulated_device():
    for expected, found in run_ranks(1, on_both_devices, device="cuda")[0]:
        assert_agree(found, expected, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["mamba1", "hybrid"])
def test_a_cuda_graph_replays_the_steps(case):
    generate = partial(our_model(case, device="cuda").generate, torch.randint(13, (2, 5), device="cuda"), 12)
    outputs = (generate(cg=cg, return_dict_in_generate=True, output_scores=True) for cg in (True, False))
    assert_agree(*({0: torch.stack(output.scores).cpu()} for output in outputs), 1e-4)


def small(**options):
    return mamba.Mamba2(8, **SMALL | options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: small(process_group=object()), "use ssm_megatron.mixers.Mamba2"),
        (lambda: small(headdim=5), "multiple of headdim"),
        (lambda: mamba.Mamba(8, dt_init="normal"), "dt_init must be"),
        (lambda: mamba.Mamba(8)(randn(5, 8)), r"must be \[B, L, d_model=8\]"),
        (lambda: mamba.Mamba(8)(randn(1, 5, 8), InferenceParams(5, 1)), "needs a layer_idx"),
        (lambda: small()(randn(1, 5, 8), cu_seqlens=torch.tensor([0, 2, 5])), "Only seq_idx separates"),
        (lambda: blocks.create_block(8, 0, {"layer": "Mamba3"}), "Mamba1 or Mamba2"),
        (lambda: blocks.Block(8, mamba.Mamba, nn.Identity, nn.RMSNorm, True), "fused_add_norm takes"),
        (lambda: our_model("mamba1").generate(torch.ones(1, 2).long(), 5, cg=True), "pass cg=False"),
        (lambda: our_model("mamba1").generate(torch.ones(1, 2).long(), 5, 0, temperature=0), "must be positive"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        call()
