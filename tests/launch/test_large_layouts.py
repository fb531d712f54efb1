"""Expert ranks, virtual stages and uneven cuts give one rank's run, alone and together, and resume in each other."""

import pytest
import torch

from support.runs import assert_same_run, layout, run, stored_tensors

# Five layers divide among no pipeline, and five micro-batches make no whole groups. The weights are large enough for
# the experts to have a good share of the gradient.
MODEL = ["model={layers: MEM*E, hidden_size: 16, init_std: 0.2, mamba2: {head_dim: 8, state_size: 4}}"]
MODEL += ["model.moe={size: 8, shared_size: 8, aux_loss_weight: 0.1}", "model.attention={heads: 2}"]
MODEL += ["model.prediction={layers: E}", "data={pack: true, sequence_length: 24}", "checkpoint={every: 1, keep: null}"]
MODEL += ["training={steps: 3, global_batch_size: 10, micro_batch_size: 1, validation_samples: 3, validate_every: 2}"]
PADDED = layout(context=2, context_layout="zigzag_per_document")
INTERLEAVED = layout(pipeline=2, virtual_pipeline=2)


def checkpoint(folder, step):
    return folder / f"checkpoints/step-{step:08}"


def assert_same_state(found, expected):
    """Adam's step hides a gradient's scale from the weights, so its moments are compared too, each by its own size."""
    found, expected = stored_tensors(found), stored_tensors(expected)
    assert found.keys() == expected.keys() and any("exp_avg" in key and ".experts." in key for key in found)
    weights = {key: float((found[key] - value).abs().max()) for key, value in expected.items()}
    relative = {key: float(torch.dist(found[key], value) / value.norm()) for key, value in expected.items()}
    print(f"stored values differ by {max(weights.values()):.1e}, and relatively by {max(relative.values()):.1e}")
    assert not {key: error for key, error in weights.items() if not error < 1e-5}
    assert not {key: error for key, error in relative.items() if error > 1e-3}


@pytest.fixture(scope="module")
def train(short_documents):
    return lambda folder, *more, **machine: run(
        folder, *MODEL, f"data.path={short_documents}", *more, recipe="tiny-moe", **machine
    )


@pytest.fixture(scope="module")
def one_rank(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    return train(folder), checkpoint(folder, 3)


LAYOUTS = {
    "experts-data": layout(data=2, expert=2),
    "experts-take-tensor": layout(tensor=2, expert=2),
    "experts-split-by-tensor": layout(tensor=2, context=2, expert=2),
    "four-experts": layout(tensor=2, data=2, expert=4),
    "copies-of-experts": [*PADDED, *layout(data=2, expert=2), "training.recompute=true"],
    "interleaved": [*INTERLEAVED, *layout(data=2, stage_layers=[1, 2, 1, 1])],
    "interleaved-padded-experts": [*INTERLEAVED, *PADDED, *layout(expert=2), "training.recompute=true"],
    "three-stages": layout(pipeline=3),
    "four-stages": layout(pipeline=4, stage_layers=[2, 1, 1, 1]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_equals_one_rank(train, one_rank, tmp_path, name):
    expected, state = one_rank
    assert_same_run(train(tmp_path, *LAYOUTS[name]), expected)
    assert_same_state(checkpoint(tmp_path, 3), state)
