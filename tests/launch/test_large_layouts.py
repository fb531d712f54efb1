"""Expert ranks, virtual stages and uneven cuts give one rank's run, alone and together, and resume in each other."""

import functools
import shutil

import pytest
import torch

from support.ranks import run_command
from support.runs import QUICK, assert_same_run, layout, metrics, run, stored_tensors

# Five layers divide among no pipeline. The weights are large enough for the experts to have a good share of the
# gradient, whose norm is clipped.
COMMON = [
    "model={layers: MEM*E, hidden_size: 16, init_std: 0.2, mamba2: {head_dim: 8, state_size: 4}}",
    "model={attention: {heads: 2}, moe: {size: 8, shared_size: 8, aux_loss_weight: 0.1}, prediction: {layers: E}}",
    "data={pack: true, sequence_length: 24}",
    "training={steps: 3, global_batch_size: 4, micro_batch_size: 1, validation_samples: 1, validate_every: 2}",
    "training.clip_norm=0.5",
    "checkpoint={every: 1, keep: null}",
    "kernels.self_test=false",
]
MODELS = {
    "softmax": [],
    "odd": ["training.global_batch_size=5"],  # virtual stages take the micro-batches in groups of three and two
    "latent": [
        "model.moe={scores: sigmoid, bias_update_rate: 0.01, latent_size: 8, latent_bias: true, shared_gate: true}",
        "model.tie_embeddings=false",
        "training.optimizer=muon",
    ],
    # In most micro-batches some rank's experts get no token.
    "starved": ["model.moe={experts: 8, top_k: 1}", "data.sequence_length=4"],
}
PADDED = layout(context=2, context_layout="zigzag_per_document")
INTERLEAVED = layout(pipeline=2, virtual_pipeline=2)
LAYOUTS = {
    "one": [],
    "ep2-dp2": layout(data=2, expert=2),
    "ep2-tp2": layout(tensor=2, expert=2),  # whole experts
    "ep2-tp2-cp2": layout(tensor=2, context=2, expert=2),  # TP splits them
    "ep2-tp2-dp2": layout(tensor=2, data=2, expert=2),
    "ep4-tp2-dp2": layout(tensor=2, data=2, expert=4),
    "ep2-cp2-dp2": [*PADDED, *layout(data=2, expert=2), "training.recompute=[moe]"],  # each has two copies
    "pp3": layout(pipeline=3),
    "pp4-cut": layout(pipeline=4, stage_layers=[2, 1, 1, 1]),
    "vp2": INTERLEAVED,
    "vp2-dp2-cut": [*INTERLEAVED, *layout(data=2, stage_layers=[1, 2, 1, 1])],
    "vp2-ep2-tp2": [*INTERLEAVED, *layout(tensor=2, expert=2)],
    "vp2-ep2-cp2": [*INTERLEAVED, *PADDED, *layout(expert=2), "training.recompute=true"],
    "vp2-ep2-tp2-cp2": [*INTERLEAVED, *PADDED, *layout(tensor=2, expert=2)],
}


def checkpoint(folder, step):
    return folder / f"checkpoints/step-{step:08}"


def assert_same_state(folder, reference):
    """Adam's step hides a gradient's scale from the weights, so its moments are compared too, each by its own size."""
    found, expected = (stored_tensors(checkpoint(own, 3)) for own in (folder, reference))
    assert found.keys() == expected.keys() and any("exp_avg" in key and ".experts." in key for key in found)
    absolute = {key: float((found[key] - value).abs().max()) for key, value in expected.items()}
    relative = {key: float(torch.dist(found[key], value) / value.norm()) for key, value in expected.items()}
    print(f"stored values differ by {max(absolute.values()):.1e}")
    assert not {key: error for key, error in absolute.items() if not error < 1e-5}
    assert not {key: error for key, error in relative.items() if error > 1e-3}


@pytest.fixture(scope="module")
def train(short_documents):
    def train(folder, model, name, *more, backend="auto", **machine):
        settings = [*COMMON, f"data.path={short_documents}", *MODELS[model], *LAYOUTS[name], *more]
        return run(folder, *settings, f"kernels.backend={backend}", recipe="tiny-moe", **machine)

    return train


@pytest.fixture(scope="module")
def one_rank(train, tmp_path_factory):
    @functools.cache
    def one_rank(model):
        folder = tmp_path_factory.mktemp(model)
        return train(folder, model, "one"), folder

    return one_rank


def assert_relay_equals_one_rank(train, one_rank, folder, model, names):
    """The first layout starts from the seed, the second takes over after step 1, and a third after step 2."""
    expected, reference = one_rank(model)
    for start, name in enumerate(names.split(",")):
        for later in range(start + 1, 4) if start else ():
            shutil.rmtree(checkpoint(folder, later))
        assert_same_run(train(folder, model, name), expected)
        assert_same_state(folder, reference)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "names"),
    [
        pytest.param("odd", "vp2-ep2-cp2,ep2-tp2,pp3", marks=pytest.mark.each_megatron),
        ("latent", "ep2-tp2-cp2,vp2"),
        ("softmax", "ep4-tp2-dp2,vp2-dp2-cut,pp4-cut"),
        ("softmax", "vp2-ep2-tp2-cp2"),
        ("latent", "ep2-cp2-dp2,vp2-ep2-tp2,one"),
        ("starved", "ep2-tp2-dp2,ep4-tp2-dp2"),
    ],
)
@pytest.mark.thorough("*dp2*", "*ep2-tp2-cp2*")
def test_layouts_equal_one_rank_and_resume_in_each_other(train, one_rank, tmp_path, model, names):
    assert_relay_equals_one_rank(train, one_rank, tmp_path, model, names)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "engine", "model", "names"),
    [
        ("cuda", True, "odd", "ep2-tp2,vp2"),
        ("npu", False, "odd", "ep2-tp2,vp2"),
        ("cuda", True, "latent", "ep2-tp2-cp2,one"),
        ("npu", False, "latent", "ep2-tp2-cp2"),
    ],
)
@pytest.mark.thorough
def test_so_they_do_on_a_simulated_device(train, one_rank, tmp_path, device, engine, model, names):
    backend = "torch" if device == "cuda" else "npu"  # Triton's interpreter is slow, and no kernel knows these layouts
    on_device = functools.partial(train, backend=backend, device=device, transformer_engine=engine)
    assert_relay_equals_one_rank(on_device, one_rank, tmp_path, model, names)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_float32_residual_crosses_virtual_stages(train, one_rank, tmp_path):
    found = train(tmp_path, "softmax", "vp2-ep2-tp2", "training.precision=bf16", "model.residual_in_fp32=true")
    expected, _ = one_rank("softmax")
    for name in ("loss", "grad_norm"):
        assert [line[name] for line in found] == pytest.approx([line[name] for line in expected], rel=2e-2)


@pytest.mark.slow
@pytest.mark.thorough
def test_weights_without_prediction_start_a_run_in_any_layout(train, tmp_path):
    train(tmp_path / "source", "softmax", "ep2-dp2", "model.prediction=null", "training.steps=1")
    found, expected = (
        train(tmp_path / name, "softmax", name, f"init_from={tmp_path / 'source'}") for name in ("vp2-ep2-tp2", "one")
    )
    assert_same_run(found, expected)


@pytest.mark.slow
def test_the_log_names_the_layout_and_each_layers_balance(tmp_path):
    small = [*QUICK, *COMMON[:2], "training.steps=1", "training.global_batch_size=4", "data.sequence_length=8"]
    result = run_command(4, "train", "tiny-moe", *small, *LAYOUTS["vp2-ep2-tp2"], f"output={tmp_path}")
    assert result.returncode == 0, result.stderr
    stored = stored_tensors(checkpoint(tmp_path, 1))
    parameters = sum(value.numel() for key, value in stored.items() if not key.startswith("optimizer."))
    assert f"{parameters:,} parameters" in result.stdout and "TP2 x CP1 x PP2 x DP1 with EP2" in result.stdout
    assert "Layers in each pipeline stage: [1, 1, 2, 1], with 2 stages on each rank." in result.stdout
    (line,) = metrics(tmp_path)
    assert "  ".join(f"{layer}: {line[f'load_balance/{layer}']:.2f}" for layer in (1, 4, 5)) in result.stdout
