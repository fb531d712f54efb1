"""Every layout gives one rank's losses and gradient norms."""

import pytest

from support.runs import assert_same_run, layout, run
from support.targets import needs_interpreter

PACKED = ["data.pack=true", "data.validation_fraction=0.05"]
TWO_PASSES = "training.micro_batch_size=4"  # a step; the usual four take many ranks far longer


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    return run(tmp_path_factory.mktemp("one"))


@pytest.mark.slow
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


@pytest.mark.slow
@needs_interpreter
@pytest.mark.parametrize("recipe", ["tiny-mamba2", "tiny-hybrid"])
@pytest.mark.thorough("tiny-hybrid")
def test_triton_equals_torch(tmp_path, short_documents, recipe):
    small = ["model.hidden_size=32", "training.global_batch_size=1", "training.micro_batch_size=1"]
    small.append("training.validation_samples=1")
    if recipe == "tiny-hybrid":
        small += [*PACKED, f"data.path={short_documents}"]
    found = (run(tmp_path / name, *small, f"kernels.backend={name}", recipe=recipe) for name in ("triton", "torch"))
    assert_same_run(*found, tolerance=2e-5)  # two sets of kernels differ by more than two layouts of one


@pytest.fixture(scope="module")
def packed(tmp_path_factory, short_documents):
    return run(tmp_path_factory.mktemp("packed"), *PACKED, f"data.path={short_documents}", recipe="tiny-hybrid")


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        layout(tensor=2, context=2, sequence=True, context_layout="zigzag_per_document"),
        layout(context=2, pipeline=2, context_layout="zigzag_per_document"),
        layout(tensor=2, context=2, sequence=True),
        layout(context=3),
        layout(tensor=4),
        layout(pipeline=2, data=2),
        [*layout(context=2, context_layout="contiguous"), "training.recompute=true"],
    ],
    ids=lambda settings: ",".join(setting.partition(".")[2] for setting in settings),
)
@pytest.mark.thorough("tensor=4", "tensor=2,context=2,sequence=true", "pipeline=2,data=2")
def test_packed_hybrid_equals_one_rank(packed, short_documents, tmp_path, settings):
    passes = [] if "parallel.data=2" in settings else [TWO_PASSES]
    found = run(tmp_path, *PACKED, f"data.path={short_documents}", *passes, *settings, recipe="tiny-hybrid")
    assert_same_run(found, packed)


@pytest.mark.slow
def test_packing_changes_the_loss(packed, short_documents, tmp_path):
    unpacked = run(tmp_path, *PACKED, f"data.path={short_documents}", "data.pack=false", recipe="tiny-hybrid")
    assert max(abs(a["loss"] - b["loss"]) for a, b in zip(unpacked, packed, strict=True)) > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_float32(one_rank, tmp_path, precision):
    found = run(tmp_path, f"training.precision={precision}", *layout(tensor=2, pipeline=2))
    for ours, theirs in zip(found, one_rank, strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=2e-2)
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=2e-2)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["tiny-mamba1", "tiny-hyena"])
@pytest.mark.thorough("tiny-hyena")
def test_other_mixers_equal_one_rank(tmp_path, recipe):
    expected = run(tmp_path / "one", recipe=recipe)
    assert expected[-1]["loss"] < expected[0]["loss"] - 1
    assert_same_run(run(tmp_path / "many", TWO_PASSES, *layout(tensor=2, context=2), recipe=recipe), expected)


@pytest.mark.slow
@pytest.mark.each_megatron
def test_every_kind_of_layer_in_bfloat16(tmp_path):
    settings = ["model.layers=MYYYYS*-", "model.hyena.filter=[short, medium, modal, implicit]", *layout(tensor=2)]
    settings.append(TWO_PASSES)
    narrow, wide = (
        run(tmp_path / p, *settings, f"training.precision={p}", recipe="tiny-hybrid") for p in ("bf16", "fp32")
    )
    assert [line["loss"] for line in narrow] == pytest.approx([line["loss"] for line in wide], rel=2e-2)


MOE = ["model.layers=ME*E", "model.moe={experts: 4, size: 64}", "model.attention={qkv_bias: true}"]


@pytest.mark.slow
@pytest.mark.each_megatron
@pytest.mark.thorough
def test_moe_equals_one_rank(tmp_path):
    expected = run(tmp_path / "one", *MOE, recipe="tiny-hybrid")
    for index, sizes in enumerate([{"tensor": 2, "context": 2, "sequence": True}, {"pipeline": 2, "data": 2}]):
        assert_same_run(run(tmp_path / str(index), *MOE, *layout(**sizes), recipe="tiny-hybrid"), expected)
