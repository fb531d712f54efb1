"""A checkpoint, optimizer included, resumes in any layout."""

import shutil

import pytest
import torch

from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.job.preflight import plan_job
from ssm_megatron_launch.recipes import load_recipe
from support.runs import assert_same_run, layout, metrics, run, stored_tensors

EVERY_OPTION = [
    "checkpoint.every=4",
    "model.mamba2={groups: 2, ssm_size: 128, projection_bias: true, D_per_channel: true}",
]


def stopped_copy(source, target):
    """As if the run had died while saving its last step."""
    shutil.copytree(source, target)
    (target / "checkpoints/step-00000008").rename(target / "checkpoints/step-00000008.partial")
    return target


@pytest.fixture(scope="module")
def whole_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    run(folder, *EVERY_OPTION, *layout(tensor=2, data=2))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes", [{}, {"tensor": 4, "sequence": True}, {"context": 2, "pipeline": 2}], ids=lambda sizes: str(list(sizes))
)
@pytest.mark.thorough("*tensor*")
def test_resumes_in_another_layout(whole_run, tmp_path, sizes):
    folder = stopped_copy(whole_run, tmp_path / "run")
    assert_same_run(run(folder, *EVERY_OPTION, *layout(**sizes)), metrics(whole_run))
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["step-00000004", "step-00000008"]
    ours, theirs = (stored_tensors(path / "checkpoints/step-00000008") for path in (folder, whole_run))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.each_megatron
def test_resumes_bit_for_bit_in_its_own_layout(tmp_path, precision):
    settings = ["checkpoint.every=4", f"training.precision={precision}", "model.dropout=0.1", *layout(data=2)]
    expected = run(tmp_path / "whole", *settings)
    assert_same_run(run(stopped_copy(tmp_path / "whole", tmp_path / "resumed"), *settings), expected, tolerance=0)

    stored = stored_tensors(tmp_path / "resumed/checkpoints/step-00000008")
    for key in (key for key in stored if not key.startswith("optimizer")):
        assert torch.equal(stored[f"optimizer.state.param.{key}"].to(stored[key].dtype), stored[key]), key
        wide = precision == "fp32" or key.endswith(("A_log", ".D", "dt_bias"))
        assert (stored[key].dtype == torch.float32) == wide, key


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.each_megatron
@pytest.mark.parametrize(
    ("precision", "optimizer", "machine"),
    [
        ("fp16", "adamw", {}),
        ("bf16", "muon", {}),
        ("bf16", "muon", {"device": "cuda", "transformer_engine": True}),
        ("fp16", "muon", {"device": "npu"}),
    ],
    ids=["fp16", "muon", "cuda", "npu"],
)
def test_experts_and_virtual_stages_resume_bit_for_bit_from_a_background_save(tmp_path, precision, optimizer, machine):
    settings = [f"training={{precision: {precision}, optimizer: {optimizer}, steps: 2, validation_samples: 2}}"]
    settings += ["checkpoint={every: 1, background: true}", "data.sequence_length=8", "kernels.backend=torch"]
    settings += ["model={hidden_size: 32, layers: MEM*E, moe: {size: 8}, attention: {heads: 2}}"]
    settings += layout(pipeline=2, virtual_pipeline=2, data=2, expert=2)
    expected = run(whole := tmp_path / "whole", *settings, recipe="tiny-moe", **machine)
    last = "checkpoints/step-00000002"
    shutil.rmtree(shutil.copytree(whole, resumed := tmp_path / "resumed") / last)
    assert_same_run(run(resumed, *settings, recipe="tiny-moe", **machine), expected, tolerance=0)
    assert expected[0]["grad_norm"] is not None
    torch.testing.assert_close(stored_tensors(resumed / last), stored_tensors(whole / last), rtol=0, atol=0)


@pytest.mark.slow
def test_a_change_to_float32_resumes_from_the_optimizers_exact_weights(tmp_path):
    settings = [*layout(data=2), "model.hidden_size=32", "data.sequence_length=8"]
    run(tmp_path, *settings, "training={steps: 1, precision: bf16}")
    run(tmp_path, *settings, "training={steps: 2, lr: 1e-30}")
    before, after = (stored_tensors(tmp_path / f"checkpoints/step-0000000{step}") for step in (1, 2))
    for key in (key for key in after if not key.startswith("optimizer")):
        torch.testing.assert_close(after[key], before[f"optimizer.state.param.{key}"], rtol=0, atol=1e-20)


@pytest.mark.each_megatron
def test_keys_are_stock_megatrons_and_old_checkpoints_go(tmp_path):
    run(tmp_path, "training.steps=3", "checkpoint.every=1", "model.tie_embeddings=false", *layout(pipeline=2))
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-00000002", "step-00000003"]
    mixer = [f"in_proj.weight.{part}" for part in ("z", "x", "B", "C", "dt")]
    mixer += [f"conv1d.{name}.{part}" for name in ("weight", "bias") for part in "xBC"]
    mixer += ["A_log", "D", "dt_bias", "norm.weight", "out_proj.weight", "in_proj.layer_norm_weight"]
    expected = {f"decoder.layers.{layer}.mixer.{key}" for layer in range(2) for key in mixer}
    expected |= {"embedding.word_embeddings.weight", "decoder.final_norm.weight", "output_layer.weight"}
    stored = stored_tensors(tmp_path / "checkpoints/step-00000003")
    assert {key for key in stored if not key.startswith("optimizer")} == expected


@pytest.mark.slow
@pytest.mark.each_megatron
def test_resumed_run_takes_the_recipes_rate(whole_run, tmp_path):
    found = run(stopped_copy(whole_run, tmp_path / "run"), *EVERY_OPTION, "training.lr=1e-12")
    assert found[-1]["lr"] == pytest.approx(1e-13)
    before, after = (stored_tensors(tmp_path / f"run/checkpoints/step-0000000{step}") for step in (4, 8))
    key = "embedding.word_embeddings.weight"
    torch.testing.assert_close(after[key], before[key], rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.mamba2.norm_eps=0.1", "model.mamba2.norm_eps was 1e-05 and is 0.1"),
        (f"data.path={__file__}", "data.path and data.tokenizer give other tokens"),
        ("training={seed: 1, global_batch_size: 4}", "global_batch_size was 8 and is 4; training.seed was 0 and is 1"),
        ("training.steps=4", "at step 8, past training.steps=4"),
    ],
    ids=["model", "corpus", "order", "steps"],
)
def test_another_run_is_refused(whole_run, change, message):
    with pytest.raises(UserError, match=message):
        plan_job(load_recipe(whole_run / "recipe.yaml", [change]))


@pytest.mark.slow
@pytest.mark.each_megatron(thorough=True)
def test_hybrid_resumes_in_another_layout(tmp_path):
    settings = [
        "checkpoint.every=4",
        "model.layers=SYYY*-EM",
        "model.moe={experts: 2, size: 16}",
        "parallel.sequence=true",
    ]
    settings += [
        "model.hyena={filter: [modal, implicit, medium], medium: {groups: 1}}",
        "model.attention.out_bias=true",
    ]
    expected = run(tmp_path / "whole", *settings, *layout(tensor=2), recipe="tiny-hybrid")
    folder = stopped_copy(tmp_path / "whole", tmp_path / "resumed")
    assert_same_run(run(folder, *settings, *layout(pipeline=2), recipe="tiny-hybrid"), expected)
    stock = {
        "4.self_attention.linear_qkv.layer_norm_weight",
        "5.mlp.linear_fc1.layer_norm_weight",
        "6.mlp.router.weight",
    }
    assert {f"decoder.layers.{key}" for key in stock} <= stored_tensors(folder / "checkpoints/step-00000008").keys()
