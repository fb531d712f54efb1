"""Every layout gives one rank's losses and gradient norms."""

import pytest

from support.runs import assert_same_run, layout, run
from support.targets import needs_interpreter

PACKED = ["data.pack=true", "data.validation_fraction=0.05"]


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    return run(tmp_path_factory.mktemp("one"))


@pytest.mark.parametrize(
    "settings",
    [
        layout(tensor=2, context=2, sequence=True),
        layout(context=3),
        layout(tensor=4),
        layout(pipeline=2, data=2),
        [*layout(context=2, pipeline=2, context_layout="contiguous"), "training.recompute=true"],
        [*layout(tensor=2, sequence=True), "training.micro_batch_size=8", "training.recompute=true"],
    ],
    ids=lambda settings: ",".join(setting.partition(".")[2] for setting in settings),
)
def test_layout_equals_one_rank(one_rank, tmp_path, settings):
    assert one_rank[-1]["loss"] < one_rank[0]["loss"] - 1
    assert_same_run(run(tmp_path, *settings), one_rank)


@needs_interpreter
def test_triton_equals_torch(tmp_path):
    small = ["model.hidden_size=32", "training.global_batch_size=1", "training.micro_batch_size=1"]
    small.append("training.validation_samples=1")
    assert_same_run(run(tmp_path / "triton", *small, "kernels.backend=triton"), run(tmp_path / "torch", *small))


@pytest.fixture(scope="module")
def packed(tmp_path_factory, short_documents):
    return run(tmp_path_factory.mktemp("packed"), *PACKED, f"data.path={short_documents}")


@pytest.mark.parametrize(
    "settings",
    [
        layout(tensor=2, context=2, sequence=True, context_layout="zigzag_per_document"),
        layout(context=2, pipeline=2, context_layout="zigzag_per_document"),
        layout(context=3, context_layout="zigzag"),
    ],
    ids=lambda settings: ",".join(setting.partition(".")[2] for setting in settings),
)
def test_packed_layout_equals_one_rank(packed, short_documents, tmp_path, settings):
    assert_same_run(run(tmp_path, *PACKED, f"data.path={short_documents}", *settings), packed)


def test_packing_changes_the_loss(packed, short_documents, tmp_path):
    unpacked = run(tmp_path, *PACKED, f"data.path={short_documents}", "data.pack=false")
    assert abs(unpacked[-1]["loss"] - packed[-1]["loss"]) > 1e-3


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_float32(one_rank, tmp_path, precision):
    found = run(tmp_path, f"training.precision={precision}", *layout(tensor=2, pipeline=2))
    for ours, theirs in zip(found, one_rank, strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=2e-2)
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=2e-2)
