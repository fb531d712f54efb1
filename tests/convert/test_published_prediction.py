"""The `mtp.*` weights of Qwen and Nemotron-H. transformers loads none, so a second model plays their layers."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from ssm_megatron.convert.blocks import blocks_of
from ssm_megatron.convert.megatron_files import write_megatron
from ssm_megatron.settings.reading import read_yaml, write_yaml
from ssm_megatron_launch import convert
from ssm_megatron_launch.recipes.sections.model import Model
from support.converted import random_value
from support.families import reloaded, tiny_model
from support.ranks import run_ranks
from support.stepped import LABELS, TOKENS, further_losses

# Their names for the embedding's norm, the hidden state's norm, the joining projection and the last norm.
QWEN = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
NEMOTRON = ("layers.0.enorm", "layers.0.hnorm", "layers.0.eh_proj", "layers.1.final_layernorm")
ONE_BLOCK = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
CASES = {
    "qwen3_next": (QWEN, ONE_BLOCK, {}),
    "qwen3_5_text": (QWEN, ONE_BLOCK, {"mtp_num_hidden_layers": 1}),
    "qwen3_5_moe_text": (QWEN, ONE_BLOCK, {"mtp_num_hidden_layers": 1}),
    "nemotron_h": (NEMOTRON, {"hybrid_override_pattern": "*E"}, {"num_nextn_predict_layers": 1}),
}


def tensors_in(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


@torch.no_grad()
def publish(family, folder):
    """Returns the losses of the token after the next."""
    (*names, last_norm), layers, _ = CASES[family]
    model, depth = tiny_model(family), tiny_model(family, seed=1, **layers)
    generator, final_norm = torch.Generator().manual_seed(2), [*depth.base_model.children()][2]
    assert "Norm" in type(final_norm).__name__
    own = [random_value("", shape, generator) for shape in ((32,), (32,), (32, 64))]
    streams = model.get_input_embeddings()(LABELS), model.base_model(TOKENS, use_cache=False).last_hidden_state
    normed = [torch.func.functional_call(final_norm, {"weight": w}, x) for w, x in zip(own, streams, strict=False)]
    hidden = depth.base_model(inputs_embeds=F.linear(torch.cat(normed, -1), own[2]), use_cache=False).last_hidden_state

    depth.save_pretrained(folder / "depth")
    mtp = {re.sub(r"^\w+", "mtp", key): t for key, t in tensors_in(folder / "depth").items() if ".layers." in key}
    mtp |= {f"mtp.{name}.weight": t for name, t in zip((*names, last_norm), (*own, final_norm.weight), strict=True)}
    model.save_pretrained(source := folder / "theirs")
    save_file(tensors_in(source) | mtp, source / "model.safetensors", {"format": "pt"})
    return F.cross_entropy(model.lm_head(hidden)[:, :-1].mT, LABELS[:, 1:], reduction="none")


@pytest.mark.slow
def test_an_import_predicts_with_them_and_an_export_returns_them(tmp_path, caplog):
    expected = {family: publish(family, tmp_path / family) for family in CASES}
    for family, (_, _, announced) in CASES.items():
        theirs, ours, again = (tmp_path / family / name for name in ("theirs", "ours", "again"))
        convert(theirs, ours, "megatron")
        convert(ours, again, "hf")
        torch.testing.assert_close(tensors_in(again), tensors_in(theirs), rtol=0, atol=0)
        assert json.loads((again / "config.json").read_text()).items() >= announced.items()
        reloaded(again)
    assert "prediction" not in caplog.text
    (found,) = run_ranks(1, further_losses, {family: tmp_path / family / "ours" for family in CASES})
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("prediction", "is_kept", "left_out"),
    [({"depth": 2, "layers": "*E"}, True, "prediction.1.*"), ({"layers": "ME"}, False, "prediction.0.*")],
)
def test_an_export_names_the_depths_that_have_no_place(prediction, is_kept, left_out, tmp_path, caplog):
    tiny_model("nemotron_h").save_pretrained(tmp_path / "theirs")
    convert(tmp_path / "theirs", tmp_path / "plain", "megatron")
    description = read_yaml(tmp_path / "plain/model.yaml")
    description["model"]["prediction"] = prediction
    blocks = blocks_of(Model.model_validate(description["model"]))
    (ours := tmp_path / "ours").mkdir()
    write_megatron(
        ours, blocks, lambda block, name, expert=None: torch.ones(block.weights[name].shape[expert is not None :])
    )
    (ours / "model.yaml").write_text(write_yaml(description))

    convert(ours, again := tmp_path / "again", "hf")
    assert f"leaves out these layers of multi-token prediction: {left_out}\n" in caplog.text
    assert any(name.startswith("mtp.") for name in tensors_in(again)) == is_kept
    assert ("num_nextn_predict_layers" in json.loads((again / "config.json").read_text())) == is_kept
