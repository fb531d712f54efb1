"""Multi-token prediction: its definition on each document alone, every layout, its plan, and its stored weights."""

import itertools
import json
import math
import shutil

import pytest
import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerLayer

from ssm_megatron_launch import convert, load_model
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.job.groups import megatron_groups
from ssm_megatron_launch.planning import print_plan
from ssm_megatron_launch.recipes import load_recipe
from ssm_megatron_launch.train.trainer import Trainer
from support.converted import train_each
from support.planned import real_memory, real_step
from support.ranks import run_ranks
from support.runs import QUICK, assert_same_run, layout, metrics, stored_tensors

LENGTH, END, DEPTH, WEIGHT = 24, 255, 2, 0.7
SMALL = [
    *QUICK,
    "model={layers: M*, hidden_size: 16, init_std: 0.2, vocab_size: 257, mamba2: {head_dim: 8, state_size: 4}}",
    f"model.prediction={{depth: {DEPTH}, loss_weight: {WEIGHT}}}",
    f"data.sequence_length={LENGTH}",
    "training={steps: 2, global_batch_size: 4}",
]
EXPERTS = [
    "model={layers: ME, prediction: {layers: ME}}",
    "model.moe={experts: 4, size: 8, latent_size: 6, latent_bias: true, shared_size: 8, shared_gate: true}",
]
UNTIED, PACKED = "model.tie_embeddings=false", "data.pack=true"


def _samples():
    """Documents of 1 to 13 tokens, some of which end beside the cuts of two context ranks."""
    rows = torch.randint(END, (8, LENGTH + 1), generator=torch.Generator().manual_seed(0))
    for row, ends in zip(rows, itertools.cycle([[4, 5, 7, 12], [10, 23], [0, 6, 18]])):
        row[ends] = END
    return [{"tokens": row[:-1], "labels": row[1:], "loss_mask": torch.ones(LENGTH)} for row in rows]


def _defined_losses(model, tokens, labels):
    """Each depth's summed loss and count on one document, which gets shorter by a token at each."""

    def norm(hidden, module):
        return F.rms_norm(hidden, hidden.shape[-1:], module.weight, 1e-5)

    def through(layers, hidden):
        for layer in layers:
            hidden = layer(hidden, attention_mask=None)
            hidden = hidden[0] if isinstance(layer, TransformerLayer) else hidden
        return hidden

    table = model.embedding.word_embeddings.weight
    output = table if model.share_embeddings_and_output_weights else model.output_layer.weight
    hidden = norm(through(model.decoder.layers, 3 * table[tokens, None]), model.decoder.final_norm)
    for shift, depth in enumerate([None, *model.prediction][: len(tokens)]):
        if depth is not None:
            pair = norm(3 * table[tokens[shift:], None], depth.embedding_norm), norm(hidden[:-1], depth.hidden_norm)
            hidden = norm(through(depth.layers, torch.cat(pair, -1) @ depth.join.weight.T), depth.final_norm)
        yield shift, F.cross_entropy(hidden[:, 0] @ output.T / 2, labels[shift:], reduction="sum"), len(hidden)


def _step_equals_the_definition():
    for settings in ([PACKED], [UNTIED, "training.recompute=true"]):
        settings += ["model={embedding_multiplier: 3, logits_divisor: 2, prediction: {layers: M*}}"]
        recipe, samples = load_recipe("tiny-hybrid", [*SMALL, *settings, "training.clip_norm=.inf"]), _samples()
        with megatron_groups(recipe):
            trainer, twin = Trainer(recipe), Trainer(recipe.replaced(training={"recompute": False})).module
            for module in (trainer.module, twin):
                generator = torch.Generator().manual_seed(0)
                for parameter in module.parameters():
                    parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
            figures = trainer.step(1, samples)

            sums, counts = [0, 0], [0, 0]
            for sample in samples[:4]:
                cuts = [end + 1 for end in range(LENGTH - 1) if recipe.data.pack and sample["tokens"][end] == END]
                for document in zip(*(sample[name].tensor_split(cuts) for name in ("tokens", "labels")), strict=True):
                    for shift, total, count in _defined_losses(twin, *document):
                        sums[shift > 0] += total
                        counts[shift > 0] += count
            assert figures["loss"] == pytest.approx(sums[0].item() / counts[0], rel=1e-5)
            assert figures["prediction_loss"] == pytest.approx(sums[1].item() / counts[1], rel=1e-5)
            expected = torch.autograd.grad((sums[0] + WEIGHT / DEPTH * sums[1]) / counts[0], list(twin.parameters()))
            for (name, parameter), gradient in zip(trainer.module.named_parameters(), expected, strict=True):
                assert (parameter.main_grad - gradient).norm() < 1e-4 * gradient.norm(), name

            first, second = (depth.layers[0].mixer.in_proj.weight for depth in Trainer(recipe).module.prediction)
            assert not torch.equal(first, second)
            tokens = samples[0]["tokens"][None]
            with pytest.raises(ValueError, match="cannot train without further_labels"):
                twin(tokens, None, None, labels=tokens)
            with pytest.raises(ValueError, match="each of the 2 depths"):
                twin(tokens, None, None, labels=tokens, further_labels=tokens[None])


@pytest.mark.slow
@pytest.mark.each_megatron
def test_a_step_has_the_losses_and_gradients_of_each_document_alone():
    run_ranks(1, _step_equals_the_definition)


def _two_steps(recipes):
    found = []
    for recipe in recipes:
        with megatron_groups(recipe):
            trainer = Trainer(recipe)
            found.append([trainer.step(step, _samples()) for step in (1, 2)])
    return found


@pytest.mark.slow
def test_every_layout_equals_one_rank():
    padded = layout(tensor=2, context=2, sequence=True, context_layout="zigzag_per_document")
    padded.append("speed.overlap_gather=true")
    cases = [
        ([*EXPERTS, "model.moe.aux_loss_weight=1", PACKED], [*padded, "training.recompute=true"]),
        ([], [*layout(pipeline=2, tensor=2), "training.micro_batch_size=1"]),
    ]
    (alone,) = run_ranks(1, _two_steps, [load_recipe("tiny-hybrid", SMALL + model) for model, _ in cases])
    split = run_ranks(4, _two_steps, [load_recipe("tiny-hybrid", SMALL + model + sizes) for model, sizes in cases])[0]
    for case, found, expected in zip(cases, split, alone, strict=True):
        for ours, theirs in zip(found, expected, strict=True):
            assert ours == pytest.approx(theirs, rel=0, abs=6e-6), case


def _measured(counted, weighed):
    return real_step(counted), real_memory(weighed)


@pytest.mark.slow
@pytest.mark.each_megatron
def test_the_plan_is_that_of_real_ranks(capsys):
    common = [*SMALL, *layout(pipeline=2), "kernels.backend=torch"]
    counted = [*common, *EXPERTS, UNTIED]
    weighed = [*common, "model={layers: -M, hidden_size: 64, mlp: {size: 256}}", "data.sequence_length=256"]
    weighed.append("model.prediction.layers=[mlp, mlp]")
    weighed.append("speed.fused_activation=false")  # a plan is for GPUs, where it would be on
    ranks = run_ranks(2, _measured, *(load_recipe("tiny-hybrid", case) for case in (counted, weighed)))
    plans = []
    for case in (counted, weighed):
        print_plan("tiny-hybrid", case, None, None, True)
        plans.append(json.loads(capsys.readouterr().out))
    assert plans[0]["parameters"] == sum(count for (_, count, _), _ in ranks) - 257 * 16
    for (stage, count, sent), (_, peak) in ranks:
        planned, memory = plans[0]["stages"][stage], plans[1]["stages"][stage]["without_recompute"]["memory"]
        assert planned["parameters"] == count
        assert planned["without_recompute"]["traffic"]["pipeline"] == sent["PIPELINE"] + sent["EMBEDDING_GROUP"]
        assert memory["total"] == pytest.approx(peak, rel=0.15)


def _logits(*folders):
    found = []
    for folder in folders:
        with load_model(folder) as model:
            found.append(model(torch.arange(9)[None]))
    return found


@pytest.mark.slow
def test_its_weights_resume_copy_and_stay_out_of_an_export(tmp_path, short_documents, caplog):
    data = [f"data.path={short_documents}", "checkpoint.every=1", "training.validation_samples=2"]
    settings = [*SMALL, *data, UNTIED, "model={layers: MM, attention: {heads: 4}}"]
    split, one, last = tmp_path / "split", tmp_path / "one", "checkpoints/step-00000002"
    run_ranks(2, train_each, [[*settings, *layout(pipeline=2), f"output={split}"]])
    shutil.copytree(split, one, ignore=shutil.ignore_patterns("step-00000002"))
    convert(split, tmp_path / "copy", "megatron")
    convert(tmp_path / "copy", tmp_path / "hf", "hf")
    assert "leaves out these layers of multi-token prediction: prediction.0.*, prediction.1.*" in caplog.text
    convert(tmp_path / "hf", tmp_path / "plain", "megatron")

    frozen = [*QUICK, *data, "training={steps: 1, global_batch_size: 2, lr: 1e-30}"]
    children = {
        "kept": [f"init_from={tmp_path}/copy", "model.prediction.loss_weight=0.3"],
        "dropped": [f"init_from={tmp_path}/copy", "model.prediction=null"],
        "added": [f"init_from={tmp_path}/plain", "model.prediction.depth=1"],
    }
    recipes = [[*frozen, *words, f"output={tmp_path / name}"] for name, words in children.items()]
    run_ranks(1, train_each, [[*settings, f"output={one}"], *recipes])
    assert_same_run(metrics(one), metrics(split))

    kept, dropped, added = (metrics(tmp_path / name)[0] for name in children)
    assert kept["loss"] == dropped["loss"] == pytest.approx(added["loss"], abs=1e-6)
    assert "prediction_loss" not in dropped and math.isfinite(added["prediction_loss"])
    trained, inherited = stored_tensors(split / last), stored_tensors(tmp_path / "kept/checkpoints/step-00000001")
    keys = [key for key in trained if key.startswith("prediction.")]
    assert "prediction.1.layers.0.mixer.A_log" in keys
    assert all(torch.equal(inherited[key], trained[key]) for key in keys)
    ((ours, exported),) = run_ranks(1, _logits, split, tmp_path / "plain")
    torch.testing.assert_close(ours, exported)


def test_its_layers_are_the_models_last_block_unless_they_are_named():
    model = load_recipe("tiny-hybrid", ["model.prediction={}"]).model
    assert model.prediction_layers == ("attention", "mlp")
    named = ["model={layers: YY-, hyena: {filter: [short, modal]}, prediction: {depth: 2, layers: Y}}"]
    model = load_recipe("tiny-hybrid", named).model
    assert model.prediction_settings() == [model.layer_settings()[1:2]] * 2


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.prediction.layers=E", r"the model's own kinds \(mamba2\), not moe"),
        ("model.prediction.layers=M?", "'\\?' is not one of those"),
        ("model.prediction.depth=192", "must be below data.sequence_length=192"),
        ("model.prediction.loss_weight=0", "loss_weight: should be greater than 0"),
    ],
)
def test_bad_settings_are_refused(setting, message):
    with pytest.raises(UserError, match=message):
        load_recipe("tiny-mamba2", [setting])
