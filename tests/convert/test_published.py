"""Checkpoints as their authors publish them, which is not always as transformers saves them."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ssm_megatron.convert.families import FAMILIES
from ssm_megatron.convert.settings import check_same, resolved
from ssm_megatron_launch import convert
from ssm_megatron_launch.conversion.families import model_from
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.recipes import load_recipe
from ssm_megatron_launch.recipes.stored import open_stored
from support.families import edit_config, reloaded, tiny_model
from support.runs import stored_tensors


def add_tensors(folder, tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors", {"format": "pt"})


def exported(source, folder, **options):
    """Its config, and its tensors under the names in its files."""
    convert(source, folder, "hf", **options)
    tensors = {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}
    return json.loads((folder / "config.json").read_text()), tensors


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_model_is_taken_from_one_of_text_and_images(family, tmp_path, caplog):
    text = tiny_model(f"{family}_text")
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "num_position_embeddings": 4}
    parts = {"text_config": text.config.to_dict() | {"mtp_num_hidden_layers": 1}, "vision_config": vision}
    config = transformers.AutoConfig.for_model(family, **parts, tie_word_embeddings=text.config.tie_word_embeddings)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(source := tmp_path / "theirs")
    add_tensors(source, {"mtp.fc.weight": torch.ones(32, 64)})

    written, _ = exported(source, tmp_path / "again", family=family)
    assert "the weights of multi-token prediction are dropped: mtp.fc.weight\n" in caplog.text
    assert "the weights of the vision encoder are dropped: model.visual.blocks.0.attn.proj.bias, " in caplog.text
    assert (written["model_type"], written["eos_token_id"]) == (f"{family}_text", 7)
    assert not written.keys() & {"mtp_num_hidden_layers", "text_config", "vision_config"}
    torch.testing.assert_close(reloaded(tmp_path / "again").state_dict(), text.state_dict(), rtol=0, atol=0)

    edit_config(source, quantization_config={"bits": 4})
    with pytest.raises(UserError, match="quantization_config="):
        convert(source, tmp_path / "refused", "megatron", family=family)
    edit_config(source, text_config=None)
    with pytest.raises(UserError, match="text_config must be a mapping"):
        convert(source, tmp_path / "refused", "megatron")


@pytest.mark.parametrize("family", ["qwen3_next", "olmo_hybrid", "nemotron_h"])
def test_weights_of_multi_token_prediction_are_named(family, tmp_path, caplog):
    tiny_model(family).save_pretrained(source := tmp_path / "theirs")
    convert(source, tmp_path / "without", "megatron")
    assert "dropped" not in caplog.text
    add_tensors(source, {"mtp.norm.weight": torch.ones(32), "mtp.fc.weight": torch.ones(32, 64)})
    if family == "nemotron_h":
        edit_config(source, num_nextn_predict_layers=1)
    written, _ = exported(source, tmp_path / "again")
    assert "multi-token prediction are dropped: mtp.fc.weight, mtp.norm.weight\n" in caplog.text
    assert "num_nextn_predict_layers" not in written


def test_qwens_fused_rows_are_sorted_by_part(tmp_path):
    """Literals, since a round trip hides mirrored mistakes. There are 2 key heads of 6 and 4 value heads of 10."""
    tiny_model("qwen3_next").save_pretrained(source := tmp_path / "theirs")
    rows = {"in_proj_qkvz": 104, "in_proj_ba": 8}
    numbered = {name: torch.arange(float(count)).outer(torch.ones(32)) for name, count in rows.items()}
    add_tensors(source, {f"model.layers.0.linear_attn.{name}.weight": value for name, value in numbered.items()})
    convert(source, tmp_path / "ours", "megatron")
    stored = stored_tensors(tmp_path / "ours")
    expected = {
        "query": [*range(6), *range(52, 58)],
        "key": [*range(6, 12), *range(58, 64)],
        "value": [*range(12, 32), *range(64, 84)],
        "z": [*range(32, 52), *range(84, 104)],
        "beta": [0, 1, 4, 5],
        "alpha": [2, 3, 6, 7],
    }
    assert {
        part: stored[f"decoder.layers.0.mixer.in_proj.weight.{part}"][:, 0].tolist() for part in expected
    } == expected


def test_olmos_convolutions_may_be_cut_anywhere(tmp_path):
    (model := tiny_model("olmo_hybrid")).save_pretrained(source := tmp_path / "theirs")
    names = [f"model.layers.0.linear_attn.{part}_conv1d.weight" for part in "qkv"]
    assert [len(load_file(source / "model.safetensors")[name]) for name in names] == [22, 22, 20]
    _, tensors = exported(source, tmp_path / "again")
    assert [len(tensors[name]) for name in names] == [12, 12, 40]
    convert(tmp_path / "again", tmp_path / "ours", "megatron")
    keys = stored_tensors(tmp_path / "ours")["decoder.layers.0.mixer.conv1d.weight.key"]
    assert torch.equal(keys, model.model.layers[0].linear_attn.conv1d.weight[12:24])

    for shape, message in {(21, 1, 3): "there are 63 rows in", (22, 3): "the settings call for [any, 1, 3]"}.items():
        add_tensors(source, {names[0]: torch.ones(shape)})
        with pytest.raises(UserError, match=re.escape(message)):
            convert(source, tmp_path / "refused", "megatron")


def test_kimi_is_read_and_written_as_its_authors_spell_it(tmp_path):
    tiny_model("kimi_linear").save_pretrained(source := tmp_path / "theirs")
    written, tensors = exported(source, again := tmp_path / "again")
    lists = {"kda_layers": [1], "full_attn_layers": [2]}
    assert written["linear_attn_config"] == lists | {"num_heads": 4, "head_dim": 6, "short_conv_kernel_size": 3}
    assert {"model.layers.0.mlp.up_proj.weight", "model.layers.1.block_sparse_moe.experts.7.w3.weight"} < tensors.keys()
    assert tensors["model.layers.0.self_attn.A_log"].shape == (1, 1, 4, 1)

    of_transformers = [
        "layer_types",
        "mlp_layer_types",
        "linear_num_heads",
        "linear_head_dim",
        "linear_conv_kernel_dim",
    ]
    of_transformers += ["num_local_experts", "num_experts_per_tok", "n_shared_experts", "n_group", "norm_topk_prob"]
    (again / "config.json").write_text(json.dumps({k: v for k, v in written.items() if k not in of_transformers}))
    for name in ("theirs", "again"):
        convert(tmp_path / name, tmp_path / f"from {name}", "megatron")
    first, second = (open_stored(tmp_path / f"from {name}").description.model for name in ("theirs", "again"))
    assert first == second and first.moe.bias_update_rate == 0.001
    assert first.layers == ("gated_delta", "mlp", "attention", "moe")


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "kimi_linear", "olmo_hybrid"])
def test_a_config_means_the_same_without_its_defaults(family):
    theirs, table = transformers.AutoConfig.for_model(family), FAMILIES[family]
    assert resolved(model_from(table, {})) == resolved(model_from(table, theirs.to_dict()))


def test_the_qwen3_next_recipe_is_what_an_import_gives():
    ours = load_recipe("qwen3-next-80b-a3b", ["data.path=corpus"]).model
    theirs = model_from(FAMILIES["qwen3_next"], {"rope_theta": 1e7})
    assert ours.moe.aux_loss_weight == pytest.approx(theirs.moe.aux_loss_weight, rel=1e-4)
    check_same(resolved(theirs), resolved(ours))
