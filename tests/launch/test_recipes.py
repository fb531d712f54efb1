import contextlib
import json
import re
from pathlib import Path

import jsonschema
import pytest

from ssm_megatron.settings.reading import read_yaml
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.job.preflight import plan_job
from ssm_megatron_launch.recipes import dump_recipe, load_recipe, shipped_recipes

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def editor():
    schema = json.loads((ROOT / "configs/recipe.schema.json").read_text())
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


@pytest.mark.slow
@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipe_loads_survives_a_round_trip_and_suits_editors(name, tmp_path, editor):
    recipe = load_recipe(name, ["data.path=corpus.txt"])
    assert recipe.output == f"runs/{name}"
    (tmp_path / "resolved.yaml").write_text(dump_recipe(recipe))
    assert load_recipe(tmp_path / "resolved.yaml") == recipe
    shipped = ROOT / f"configs/{name}.yaml"
    assert shipped.read_text().startswith("# yaml-language-server: $schema=recipe.schema.json\n")
    for path in (shipped, tmp_path / "resolved.yaml"):
        editor.validate(read_yaml(path))


@pytest.mark.parametrize("name", [name for name in shipped_recipes() if name.startswith("tiny-")])
def test_every_tiny_recipe_allows_the_same_layouts(name):
    for sizes in ("{tensor: 4, context: 3, pipeline: 2}", "{tensor: 2, context: 4, sequence: true}"):
        assert load_recipe(name, [f"parallel={sizes}"]).parallel.tensor > 1


def test_bases_then_file_then_command_line(tmp_path):
    (tmp_path / "middle.yaml").write_text("base: tiny-mamba2\ntraining: {lr: 1e-4, steps: 5}\nparallel:\n")
    (tmp_path / "top.yaml").write_text(
        "base: middle.yaml\nmodel: {layers: MMM, mamba2: {norm: off}}\ntraining: {steps: 6}"
    )
    recipe = load_recipe(tmp_path / "top.yaml", ["training.seed=1", "training={seed: 2}", "output=a: #1"])
    assert (recipe.training.lr, recipe.training.steps, recipe.training.seed, recipe.output) == (1e-4, 6, 2, "a: #1")
    assert (len(recipe.model.layers), recipe.model.mamba2.norm, recipe.model.mamba2.state_size) == (3, "off", 32)


@pytest.mark.parametrize("paths", ["[0.3, a, 0.7, b]", "[{path: a, weight: 0.3}, {path: b, weight: 0.7}]"])
def test_weighted_paths(paths):
    sources = load_recipe("tiny-mamba2", [f"data.path={paths}"]).data.path
    assert [(source.path, source.weight) for source in sources] == [("a", 0.3), ("b", 0.7)]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("paralel.tensor=2", "command line: unknown key paralel.tensor; did you mean parallel.tensor?"),
        ("model.mamba2.state_szie=2", "did you mean model.mamba2.state_size?"),
        ("model.state_size=2", "did you mean model.mamba1.state_size or model.mamba2.state_size or model.mamba3."),
        ("lr=1", "did you mean training.lr?"),
        ("training.steps", "not of the form key=value"),
        ("training.steps=many", "training.steps: should be a valid integer"),
        ("training.steps=true", "training.steps cannot be true"),
        ("training.lr=.nan", "training.lr"),
        ("training=3", "training is a section"),
        ("training.precision=fp8", "'fp32', 'bf16' or 'fp16', not 'fp8'"),
        ("training.warmup_steps=200", "must be below steps=200"),
        ("training.global_batch_size=6", "micro_batch_size=4 must divide"),
        ("model.layers=MX", "'X' is not one of those"),
        ("model.mamba2.head_dim=48", "head_dim=48 must divide"),
        ("model.layers=ME parallel.tensor=2", "MoE layer needs parallel.sequence"),
        ("model.layers=M* model.attention={heads: 4,kv_heads: 3}", "attention: kv_heads=3 must divide the 4 heads"),
        ("model.layers=YY model.hyena.modal.groups=3", "hyena: modal.groups=3 must divide"),
        ("model.hyena.modal.mode=3", "did you mean model.hyena.modal.modes?"),
        ("model.hyena.filter=long", "model.hyena.filter"),
        ("parallel.tensor=3", "must divide Mamba-2's 8 heads. Legal sizes: 1, 2, 4, 8"),
        ("parallel.pipeline=3", "each stage needs one of the 2 layers. Legal sizes: 1, 2"),
        ("parallel.data=4", "Legal sizes: 1, 2"),
        ("parallel.context=2 data.sequence_length=10", "into 4 equal pieces. Legal sizes: 1, 5"),
        ("parallel={tensor: 4,context: 4,sequence: true} data.sequence_length=24", "6 tokens of a context rank"),
    ],
)
def test_mistake_is_explained(overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_recipe("tiny-mamba2", re.split(r"(?<!:) ", overrides))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("base: [a, b]", "line 1: base names one recipe"),
        ("base: tiny-mamba9", "no shipped recipe 'tiny-mamba9'"),
        ("- 1", "a recipe is a mapping"),
        ("base: shakespeare", r"shakespeare\.yaml, line \d+: data\.path is required"),
    ],
)
def test_bad_file_is_explained(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_recipe(tmp_path / "bad.yaml")


def test_data_parallel_size_follows_the_job():
    assert load_recipe("tiny-mamba2", ["parallel.tensor=2"], world_size=4).parallel.data == 2
    with pytest.raises(UserError, match="needs a multiple of 2 ranks, but the job has 3"):
        load_recipe("tiny-mamba2", ["parallel.tensor=2"], world_size=3)
    with pytest.raises(UserError, match="needs 2 ranks, but the job has 4"):
        load_recipe("tiny-mamba2", ["parallel.data=2"], world_size=4)


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ("parallel:\nmodel: {layers: 'M*-ESY', hyena: {filter: [short, modal]}}", True),
        ("training: {steps: '10_000', lr: '3e-4', clip_norm: .inf}\ncheckpoint: {every: null}", True),
        ("data: {path: a.txt}\nmonitoring: {profile_steps: 5, wandb: {project: a}}", True),
        ("data: {path: [3, a, 1, b]}", True),
        ("data: {path: [{path: a, weight: 1}]}", True),
        ("data: {path: [{path: a, weigth: 1}]}", False),
        ("model: {layers: MX}", False),
        ("model: {hyena: {modal: {mode: 2}}}", False),
        ("training: {steps: 0}", False),
        ("training: {steps: 8k}", False),
        ("training: {adam_betas: [0.9, 1.5]}", False),
        ("training: {precision: fp8}", False),
    ],
)
def test_json_schema_agrees_with_the_loader(tmp_path, editor, text, is_valid):
    (tmp_path / "a.yaml").write_text(f"base: tiny-mamba2\n{text}")
    assert editor.is_valid(read_yaml(tmp_path / "a.yaml")) == is_valid
    with contextlib.nullcontext() if is_valid else pytest.raises(UserError):
        load_recipe(tmp_path / "a.yaml")


def test_plan_needs_no_corpus():
    assert load_recipe("shakespeare", needs_data=False).data.sequence_length == 64
    assert load_recipe("tiny-mamba2", needs_data=False) == load_recipe("tiny-mamba2")


def test_state_too_large_for_the_backend_is_refused_before_any_rank():
    with pytest.raises(UserError, match="largest state size is 256, not 300"):
        plan_job(load_recipe("tiny-hybrid", ["kernels.backend=triton", "model.hyena.modal.modes=300"]))
