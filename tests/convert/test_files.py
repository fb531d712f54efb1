"""What travels with the weights, how they are read, and how much memory that takes."""

import json
import math
import re
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from ssm_megatron_launch import convert
from ssm_megatron_launch.recipes.stored import open_stored
from support import original_formats
from support.converted import peak_growths
from support.families import edit_config, reloaded, tiny_model
from support.ranks import run_ranks
from support.runs import stored_tensors


@pytest.mark.parametrize("spelling", [math.inf, {"__float__": "Infinity"}])
def test_infinity_and_unread_keys_survive(tmp_path, spelling):
    tiny_model("mamba2").save_pretrained(tmp_path / "theirs")
    edit_config(tmp_path / "theirs", time_step_limit=[0.25, spelling], note="kept", auto_map={"AutoModel": "a.B"})
    convert(tmp_path / "theirs", tmp_path / "ours", "megatron")
    assert open_stored(tmp_path / "ours").description.model.mamba2.dt_limit == (0.25, math.inf)
    convert(tmp_path / "ours", tmp_path / "again", "hf")
    assert re.search(r"0\.25,\s+Infinity", (tmp_path / "again/config.json").read_text())
    config = reloaded(tmp_path / "again").config
    assert (list(config.time_step_limit), config.note, hasattr(config, "auto_map")) == ([0.25, math.inf], "kept", False)


def test_sixteen_bits_are_kept(tmp_path):
    (model := tiny_model("mamba").bfloat16()).save_pretrained(tmp_path / "theirs")
    convert(tmp_path / "theirs", tmp_path / "ours", "megatron")
    assert open_stored(tmp_path / "ours").description.precision == "bf16"
    types = {key.removeprefix("decoder.layers.0."): t.dtype for key, t in stored_tensors(tmp_path / "ours").items()}
    assert (types["mixer.in_proj.weight.x"], types["mixer.A_log"]) == (torch.bfloat16, torch.float32)
    convert(tmp_path / "ours", tmp_path / "again", "hf")
    torch.testing.assert_close(reloaded(tmp_path / "again").state_dict(), model.state_dict(), rtol=0, atol=0)


def test_torch_files_in_shards_of_both_formats(tmp_path):
    tiny_model("mamba").save_pretrained(source := tmp_path / "theirs")
    convert(source, tmp_path / "expected", "megatron")
    state = load_file(source / "model.safetensors")
    state["lm_head.weight"] = state.pop("backbone.embeddings.weight")  # either name serves when they are tied
    places = {name: f"part-{n % 2}.bin" for n, name in enumerate(state)}
    for n in range(2):
        part = {name: state[name] for name in state if places[name] == f"part-{n}.bin"}
        torch.save(part, source / f"part-{n}.bin", _use_new_zipfile_serialization=bool(n))
    (source / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    (source / "model.safetensors").unlink()
    convert(source, tmp_path / "ours", "megatron")
    torch.testing.assert_close(stored_tensors(tmp_path / "ours"), stored_tensors(tmp_path / "expected"), rtol=0, atol=0)


def test_tokenizer_travels(tmp_path):
    tiny_model("mamba").save_pretrained(source := tmp_path / "theirs")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({letter: n for n, letter in enumerate("abcdefgh")}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(source / "tokenizer.json"))
    (source / "chat_template.jinja").write_text("{{ messages }}")
    convert(source, tmp_path / "ours", "megatron")
    assert open_stored(tmp_path / "ours").load_tokenizer().eod == 7  # the config's
    convert(tmp_path / "ours", tmp_path / "again", "hf")
    again = transformers.AutoTokenizer.from_pretrained(tmp_path / "again")
    assert (again.encode("c b"), again.eos_token_id, again.chat_template) == ([2, 1], 7, "{{ messages }}")


def test_evo2_reads_bytes_and_ends_with_zero(tmp_path):
    source, config = original_formats.save("evo2", original_formats.define("evo2")[0], tmp_path / "theirs")
    convert(source, tmp_path / "ours", "megatron", config=config)
    tokenizer = open_stored(tmp_path / "ours").load_tokenizer()
    assert (tokenizer.encode_many(["ACGT é"])[0].tolist(), tokenizer.eod) == (list("ACGT é".encode()), 0)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's count of peak memory")
def test_memory_holds_layers_and_not_the_model(tmp_path):
    shape = {"hidden_size": 384, "num_hidden_layers": 40, "vocab_size": 512}
    with torch.device("meta"):
        model = transformers.MambaForCausalLM(transformers.MambaConfig(**shape))
    model.config.save_pretrained(tmp_path / "torch")
    state = {name: torch.ones(value.shape) for name, value in model.state_dict().items()}
    torch.save(state, tmp_path / "torch/pytorch_model.bin")
    size = sum(value.nbytes for value in state.values())
    (growths,) = run_ranks(1, peak_growths, tmp_path)
    print(f"{size / 2**20:.0f} MiB;", {step: f"{growth / 2**20:.0f} MiB" for step, growth in growths.items()})
    assert max(growths.values()) < size / 5
