"""After an import or an export, text is read, ended and scored as the source did it, and training has its objective."""

import dataclasses
import json
import shutil

import pytest
import tokenizers
import torch
import transformers

from ssm_megatron.convert.families import FAMILIES as FAMILY_TABLES
from ssm_megatron.settings.reading import read_yaml, write_yaml
from ssm_megatron_launch import convert, load_model
from ssm_megatron_launch.conversion.families import family_for_export
from ssm_megatron_launch.conversion.sources import open_source
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.inference.reading import TextReader
from ssm_megatron_launch.recipes import load_recipe
from ssm_megatron_launch.recipes.stored import open_stored
from support import original_formats
from support.converted import TOKENS, assert_same_logits, loss_of, train_each
from support.families import VARIANTS, edit_config, reloaded, tiny_model
from support.ranks import run_ranks

pytestmark = pytest.mark.slow

LETTERS = "▁<>/acdeghnstACGT"
SPECIAL = ["<unk>", "<s>", "</s>", "<end>"]
TEXT = " the<end> cat"
FAMILIES = [name for name in VARIANTS if "/" not in name]


def save_tokenizer(folder, **settings):
    """It starts every text with <s>, and would cut a long one short if it were asked to."""
    vocabulary = {token: number for number, token in enumerate([*LETTERS, "th", *SPECIAL])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("t", "h")], unk_token="<unk>"))
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    tokenizer.add_special_tokens(SPECIAL)
    start = [("<s>", vocabulary["<s>"])]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=start)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | settings))
    return vocabulary


def ids_of(folder, text):
    stored = open_stored(folder)
    return TextReader(stored.load_tokenizer(), stored.description).prompt(text)


def by_us(folder, text, scratch):
    """The prompt's ids, its greedy continuation with log-probabilities, and its loss."""
    (data := scratch / "text.txt").write_text(text)
    with load_model(folder) as model:
        new = model.generate(text, max_new_tokens=4)
        return model.reader.prompt(text), new.tokens, new.logprobs, model.evaluate(data).loss


@torch.no_grad()
def by_transformers(folder, text):
    model = reloaded(folder)
    is_forced = FAMILY_TABLES[model.config.model_type].tokenizer_class is not None
    reader = transformers.PreTrainedTokenizerFast if is_forced else transformers.AutoTokenizer
    ids = torch.tensor([reader.from_pretrained(folder).encode(text)])
    whole = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, do_sample=False)
    logprobs = model(whole).logits[0, :-1].log_softmax(-1).gather(1, whole[0, 1:, None])[ids.shape[1] - 1 :, 0]
    loss = model(ids, labels=ids).loss.item()
    new = whole[0, ids.shape[1] :].tolist()
    return ids[0].tolist(), new, pytest.approx(logprobs.tolist(), abs=1e-4), pytest.approx(loss, abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_import_and_its_export_read_end_and_score_as_the_source(family, tmp_path):
    tiny_model(family).save_pretrained(source := tmp_path / "theirs")
    vocabulary = save_tokenizer(source)
    last = by_transformers(source, TEXT)[1][:3][-1]
    # transformers stops at the generation config's token, and not at the tokenizer's.
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": last, "suppress_tokens": [47]}))
    expected = by_transformers(source, TEXT)
    assert expected[0][0] == vocabulary["<s>"] and vocabulary["<end>"] in expected[0]
    convert(source, tmp_path / "ours", "megatron")
    convert(tmp_path / "ours", tmp_path / "again", "hf")
    found = by_us(tmp_path / "ours", TEXT, tmp_path)
    assert found == expected and found == by_transformers(tmp_path / "again", TEXT)
    stored = open_stored(tmp_path / "ours")
    assert stored.end_tokens(stored.load_tokenizer()) == [last] and stored.suppressed_tokens(None) == [47]

    data = load_recipe("tiny-mamba2", [f"init_from={tmp_path / 'ours'}"]).data
    assert (data.bos_token, data.eod_token, data.split_special_tokens) == ("<s>", "</s>", False)
    before, after = (transformers.AutoConfig.from_pretrained(path) for path in (source, tmp_path / "again"))
    for key in ("residual_in_fp32", "router_aux_loss_coef", "max_position_embeddings"):
        assert getattr(after, key, None) == getattr(before, key, None), key
    assert stored.description.model.residual_in_fp32 == getattr(before, "residual_in_fp32", False)


@pytest.mark.parametrize(
    "settings",
    [
        {"split_special_tokens": True},
        {"pad_token": "t"},
        {"additional_special_tokens": ["t"]},
        {"extra_special_tokens": {"image_token": "t"}},
        ("special_tokens_map.json", {"pad_token": {"content": "t"}}),
        ("added_tokens.json", {"cat": 22}),
        {"added_tokens_decoder": {"22": {"content": "cat", "special": False, "normalized": False}}},
    ],
)
def test_an_import_follows_the_tokenizers_other_files(settings, tmp_path):
    tiny_model("mamba").save_pretrained(source := tmp_path / "theirs")
    save_tokenizer(source)
    plain = transformers.AutoTokenizer.from_pretrained(source).encode(TEXT)
    if isinstance(settings, dict):
        save_tokenizer(source, **settings)
    else:
        (source / settings[0]).write_text(json.dumps(settings[1]))
    convert(source, tmp_path / "ours", "megatron")
    assert ids_of(tmp_path / "ours", TEXT) == transformers.AutoTokenizer.from_pretrained(source).encode(TEXT) != plain


def test_the_configs_end_token_comes_before_one_known_by_name(tmp_path):
    tiny_model("mamba").save_pretrained(source := tmp_path / "theirs")
    vocabulary = save_tokenizer(source, eos_token=None)
    (source / "generation_config.json").unlink()
    for configured, expected in {"<end>": "<end>", "a": "</s>"}.items():
        edit_config(source, eos_token_id=vocabulary[configured], suppress_tokens=[3])
        convert(source, ours := tmp_path / str(vocabulary[configured]), "megatron")
        assert open_stored(ours).description.eod_token == expected
    assert open_stored(ours).suppressed_tokens(None) == reloaded(source).generation_config.suppress_tokens == [3]


@pytest.mark.parametrize(
    "name", ["LlamaTokenizerFast", "GPTNeoXTokenizer", "Qwen2Tokenizer", "PreTrainedTokenizerFast"]
)
def test_an_import_says_where_transformers_would_read_or_decode_otherwise(name, tmp_path, caplog):
    tiny_model("mamba").save_pretrained(source := tmp_path / "theirs")
    save_tokenizer(source, tokenizer_class=name)
    (source / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.2, "num_beams": 1}))
    convert(source, tmp_path / "ours", "megatron")
    differs = ids_of(tmp_path / "ours", "a the") != transformers.AutoTokenizer.from_pretrained(source).encode("a the")
    assert differs == (f"{name} has other rules" in caplog.text) == (name != "PreTrainedTokenizerFast")
    assert "does not apply the source's repetition_penalty=1.2;" in caplog.text


@pytest.mark.parametrize("rules", ["ours", "Qwen2Tokenizer", "Qwen3_5Tokenizer"])
def test_both_ways_warn_where_transformers_insists_on_a_tokenizer_class(rules, tmp_path, caplog):
    tiny_model("qwen3_5_moe_text").save_pretrained(source := tmp_path / "theirs")
    if rules == "ours":
        save_tokenizer(source)
    else:  # the last two letters are the bytes of a combining mark
        vocabulary = {token: number for number, token in enumerate([*"Ġt", "tÌ", *"Ìģ"])}
        getattr(transformers, rules)(vocab=vocabulary, merges=[("t", "Ì")]).save_pretrained(source)
    convert(source, tmp_path / "ours", "megatron")
    convert(tmp_path / "ours", again := tmp_path / "again", "hf")
    ids = ids_of(tmp_path / "ours", text := " t\u0301")
    assert transformers.PreTrainedTokenizerFast.from_pretrained(again).encode(text) == ids
    differs = transformers.AutoTokenizer.from_pretrained(again).encode(text) != ids
    warnings = ["Qwen3_5Tokenizer has other rules" in caplog.text, "AutoTokenizer replaces" in caplog.text]
    assert [differs, *warnings] == [rules != "Qwen3_5Tokenizer"] * 3


def test_naming_the_end_token_does_not_change_how_text_is_cut(tmp_path):
    tiny_model("mamba").save_pretrained(source := tmp_path / "theirs")
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({t: n for n, t in enumerate([*"abcdefgh", "ah"])}, [("a", "h")])
    )
    tokenizer.save(str(source / "tokenizer.json"))  # the config ends a text with 7, which is "h"
    convert(source, tmp_path / "plain", "hf")
    tokenizer.add_special_tokens(["<x>"])
    tokenizer.save(str(source / "tokenizer.json"))
    convert(source, tmp_path / "special", "hf")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "plain").encode("bah") == [1, 8]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "special").encode("<x>ah") == [9, 8]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    # This class would build another tokenizer, and the second file would name another end.
    save_tokenizer(folder / "words", tokenizer_class="LlamaTokenizerFast", add_bos_token=True, chat_template="{{ 1 }}")
    (folder / "words/special_tokens_map.json").write_text(json.dumps({"eos_token": "</s>", "pad_token": "t"}))
    (folder / "a.txt").write_text(TEXT * 800)
    (folder / "a.fa").write_text(">chr1\n" + "acgtACGT\n" * 20)
    small = ["model.hidden_size=16", "model.mamba2={head_dim: 8, state_size: 4}", "model.init_std=0.5"]
    short = ["training={steps: 1, global_batch_size: 1, micro_batch_size: 1}", "data.validation_fraction=0"]
    short += ["data.sequence_length=16", f"data.path={folder / 'a.txt'}"]
    words = [*small, f"data.tokenizer={folder / 'words'}"]
    genome = ["model.layers=M", f"data.path={folder / 'a.fa'}"]
    recipes = {
        "plain": [*words, "model.layers=M*", "model.attention.heads=1", "data.sequence_length=8192"],
        "whole": [*words, "model.layers=M", "data={split_special_tokens: false, bos_token: <s>, eod_token: <end>}"],
        "bytes": [*small, "model.layers=M", "model.vocab_size=300"],
        "genome": [*small, *genome, "model.vocab_size=300"],
        "marked": [*words, *genome, "data.split_special_tokens=false"],
        "shorter": [f"init_from={folder / 'plain'}"],
    }
    run_ranks(1, train_each, [[*short, *own, f"output={folder / name}"] for name, own in recipes.items()])
    return folder


def test_every_copy_of_a_run_reads_text_as_its_training_did(runs, tmp_path):
    """One test, so that parallel workers do not each train the runs."""
    vocabulary = save_tokenizer(tmp_path / "words")
    cases = {
        "plain": (TEXT, [vocabulary[token] for token in ["▁", "th", *"e<end>▁cat"]], vocabulary["</s>"]),
        "whole": (
            TEXT,
            [vocabulary[token] for token in ["<s>", "▁", "th", "e", "<end>", *"▁cat"]],
            vocabulary["<end>"],
        ),
        "bytes": ("a <0xFF>", list(b"a <0xFF>"), 255),
        "genome": ("acgt\nACgt", list(b"ACGTACGT"), 255),
        "marked": ("<s>ac gT", [vocabulary[token] for token in ["<s>", *"ACGT"]], vocabulary["</s>"]),
    }
    for name, (text, ids, end) in cases.items():
        ours, theirs, back = (tmp_path / f"{name} {copy}" for copy in ("ours", "theirs", "back"))
        convert(runs / name, ours, "megatron")
        convert(ours, theirs, "hf")
        convert(theirs, back, "megatron")
        found, exported = by_us(runs / name, text, tmp_path), by_transformers(theirs, text)
        assert found[0] == ids, name
        assert found == by_us(ours, text, tmp_path) and found == exported and ids_of(back, text) == ids
        tokenizer = transformers.AutoTokenizer.from_pretrained(theirs)
        assert tokenizer.eos_token_id == reloaded(theirs).generation_config.eos_token_id == end, name
        assert tokenizer.chat_template == (None if end == 255 else "{{ 1 }}")

    with load_model(runs / "plain") as model:  # 22 tokens in 128 rows
        assert max(model.generate("a", max_new_tokens=30, temperature=100, stop_tokens=[]).tokens) < len(vocabulary)
    assert reloaded(tmp_path / "plain theirs").generation_config.suppress_tokens == list(range(22, 128))
    assert reloaded(tmp_path / "bytes theirs").generation_config.suppress_tokens == list(range(256, 300))
    stored = open_stored(runs / "bytes")  # as if bytes had only stood in for the tokenizer of a prefix
    stand_in = dataclasses.replace(stored, description=stored.description.model_copy(update={"largest_token": 256}))
    assert stand_in.suppressed_tokens(stored.load_tokenizer()) == []

    convert(runs / "shorter", tmp_path / "shorter", "hf")
    for name in ("plain theirs", "shorter"):
        assert transformers.AutoConfig.from_pretrained(tmp_path / name).max_position_embeddings == 8192

    # A run's copy in the first format.
    written = read_yaml(description := tmp_path / "plain ours/model.yaml")
    first = {key: written[key] for key in ("model", "precision", "tokenizer", "eod_token")}
    description.write_text(write_yaml(first | {"version": 1, "origin": {}}))
    assert ids_of(description.parent, TEXT) == cases["plain"][1]

    # A checkpoint from before these were recorded.
    checkpoint = shutil.copytree(open_stored(runs / "genome").folder, tmp_path / "early")
    (checkpoint / "manifest.json").unlink()
    progress = json.loads((checkpoint / "checkpoint.json").read_text())
    assert progress.pop("upper_case") and progress.pop("largest_token")
    (checkpoint / "checkpoint.json").write_text(json.dumps(progress))
    early = open_stored(checkpoint)
    assert ids_of(checkpoint, "acgt") == list(b"ACGT")
    assert early.suppressed_tokens(early.load_tokenizer()) == list(range(256, 300))


def _balancing_loss(output):
    """The sum of those that Megatron has hung on the graph."""
    nodes, seen = [output.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    return sum(node.saved_tensors[0].item() for node in seen if "AuxLoss" in node.name())


def test_jambas_balancing_loss_keeps_its_size(tmp_path):
    shape = {"vocab_size": 48, "hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 1}
    experts = {"expert_layer_period": 1, "expert_layer_offset": 0, "num_experts": 4, "router_aux_loss_coef": 1.0}
    torch.manual_seed(0)
    config = transformers.JambaConfig(num_hidden_layers=8, num_key_value_heads=1, **shape, **experts)
    (theirs := transformers.JambaForCausalLM(config)).save_pretrained(tmp_path / "theirs")
    convert(tmp_path / "theirs", tmp_path / "ours", "megatron")
    with load_model(tmp_path / "ours") as model:
        found = _balancing_loss(model.module.train().requires_grad_()(TOKENS, None, None))
    expected = theirs(TOKENS, output_router_logits=True).aux_loss.item()
    print(f"balancing loss {found:.4f}, and in transformers {expected:.4f}")
    assert found == pytest.approx(expected, rel=0.02) and expected == pytest.approx(2.0, rel=0.02)
    convert(tmp_path / "ours", tmp_path / "again", "hf")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "again").router_aux_loss_coef == 1.0


@pytest.mark.parametrize(
    ("family", "changes"),
    [("jamba", {"num_hidden_layers": 2}), ("granitemoehybrid", {"num_hidden_layers": 1, "layer_types": ["mamba"]})],
)
def test_one_layer_of_experts_has_the_sources_gradient(family, changes, tmp_path, monkeypatch):
    monkeypatch.setitem(VARIANTS, family, VARIANTS[family] | changes | {"router_aux_loss_coef": 3.0})
    (theirs := tiny_model(family)).save_pretrained(tmp_path / "theirs")
    convert(tmp_path / "theirs", tmp_path / "ours", "megatron")
    loss = theirs(TOKENS, labels=TOKENS, output_router_logits=True, use_cache=False).loss
    (expected,) = torch.autograd.grad(loss, [p for name, p in theirs.named_parameters() if "router" in name])
    with load_model(tmp_path / "ours") as model:
        routers = [p.requires_grad_() for name, p in model.module.train().named_parameters() if "router" in name]
        (found,) = torch.autograd.grad(loss_of(model.module(TOKENS, None, None)), routers)
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_keys_that_a_config_leaves_out_have_transformers_defaults(family):
    theirs, table = transformers.AutoConfig.for_model(family), FAMILY_TABLES[family]
    keys = table.defaults.keys() & {"residual_in_fp32", "router_aux_loss_coef", "num_experts_per_tok"}
    ours = {**table.implied, **{key: table.defaults[key] for key in keys}}
    assert ours == {key: getattr(theirs, key) for key in ours}


def test_training_options_travel_or_are_named(tmp_path, caplog):
    tiny_model("nemotron_h").save_pretrained(source := tmp_path / "theirs")
    assert open_source(source, None, None).model.moe.bias_update_rate == 0.001
    assert "as if it had moe_router_bias_update_rate=0.001" in caplog.text
    edit_config(source, moe_router_bias_update_rate=0.0)
    assert open_source(source, None, None).model.moe.bias_update_rate == 0
    transformers.NemotronHForCausalLM(tiny_model("nemotron_h").config).save_pretrained(tmp_path / "never updated")
    assert open_source(tmp_path / "never updated", None, None).model.moe.bias_update_rate == 0

    edit_config(source, residual_in_fp32=True, moe_router_bias_update_rate=0.002)
    convert(source, tmp_path / "ours", "megatron")
    model = open_stored(tmp_path / "ours").description.model
    assert (model.residual_in_fp32, model.moe.bias_update_rate) == (True, 0.002)
    exported = family_for_export(model, {}, None)[1]
    assert (exported["residual_in_fp32"], exported["moe_router_bias_update_rate"]) == (True, 0.002)

    description = read_yaml(tmp_path / "ours/model.yaml")
    description["model"]["moe"]["aux_loss_weight"] = 0.5
    (tmp_path / "ours/model.yaml").write_text(write_yaml(description))
    convert(tmp_path / "ours", tmp_path / "again", "hf")
    lost = [message for message in caplog.messages if "no option" in message]
    assert len(lost) == 1 and "nemotron_h has no option for model.moe.aux_loss_weight=0.5" in lost[0]

    tiny_model("bamba").save_pretrained(tmp_path / "bamba")
    edit_config(tmp_path / "bamba", z_loss_coefficient=1e-4)
    with pytest.raises(UserError, match=r"z_loss_coefficient=0\.0001 is not supported"):
        convert(tmp_path / "bamba", tmp_path / "refused", "megatron")


@pytest.mark.parametrize("family", ["mamba", "jamba"])
def test_the_first_format_keeps_its_numbers(family, tmp_path):
    tiny_model(family).save_pretrained(source := tmp_path / "theirs")
    edit_config(source, router_aux_loss_coef=0.25, num_experts_per_tok=1)
    vocabulary = save_tokenizer(source)
    convert(source, ours := tmp_path / "ours", "megatron")
    written = read_yaml(ours / "model.yaml")
    first = {key: written[key] for key in ("model", "precision", "tokenizer", "eod_token", "origin")}
    del first["model"]["residual_in_fp32"]
    first["model"].setdefault("moe", {})["aux_loss_weight"] = 0.25
    (ours / "model.yaml").write_text(write_yaml(first | {"version": 1}))

    (data := tmp_path / "a.txt").write_text(TEXT)
    with load_model(ours) as model:
        start, *rest = model.reader.prompt(TEXT)
        assert start == vocabulary["<s>"] and model.evaluate(data) == model.evaluate(rest)
        assert model.stored.end_tokens(model.tokenizer) == [7, vocabulary["</s>"]]
    recipe = load_recipe("tiny-mamba2", [f"init_from={ours}"])
    assert recipe.data.bos_token is None and recipe.data.split_special_tokens and not recipe.model.residual_in_fp32
    convert(ours, tmp_path / "again", "hf")
    again = json.loads((tmp_path / "again/config.json").read_text())
    assert (again["router_aux_loss_coef"], again.get("residual_in_fp32")) == (0.25, family == "mamba" or None)


@pytest.mark.parametrize("variant", ["stripedhyena", "evo2"])
def test_a_filter_that_they_would_reverse_is_refused(variant, tmp_path):
    state = original_formats.define(variant)[0]
    source, config = original_formats.save(variant, state, tmp_path / "theirs", long_fir_threshold=8)
    with pytest.raises(UserError, match="long_fir_threshold=8 is not supported"):
        convert(source, tmp_path / "ours", "megatron", config=config)


@pytest.mark.parametrize(
    ("variant", "rounding", "stored_as"),
    [
        ("evo2/flipped", torch.bfloat16, torch.bfloat16),
        ("evo2/flipped", torch.bfloat16, torch.float32),
        ("evo2", torch.float16, torch.float16),
        ("stripedhyena", torch.bfloat16, torch.bfloat16),  # whose code works them out again
    ],
)
def test_rounded_frequencies_count_where_their_code_uses_them(variant, rounding, stored_as, tmp_path):
    state, expected = original_formats.define(variant, torch.float32 if variant == "stripedhyena" else rounding)
    state |= {name: value.to(rounding).to(stored_as) for name, value in state.items() if name.endswith("inv_freq")}
    source, config = original_formats.save(variant, state, tmp_path / "theirs")
    convert(source, tmp_path / "ours", "megatron", config=config)
    with load_model(tmp_path / "ours") as model:
        assert_same_logits(variant, {"whole": model(TOKENS)}, expected)


def test_evo2_with_frequencies_that_are_only_near_is_refused(tmp_path):
    source, config = original_formats.save(
        "evo2", original_formats.define("evo2")[0], tmp_path / "a", rotary_emb_base=50.1
    )
    with pytest.raises(UserError, match="inv_freq would be dropped"):
        convert(source, tmp_path / "ours", "megatron", config=config)
