"""`plan`, against real ranks."""

import json
import re

import pytest

from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.planning import parse_memory, print_plan
from ssm_megatron_launch.recipes import load_recipe, shipped_recipes
from support.planned import real_memory, real_step
from support.ranks import run_ranks
from support.runs import layout

EVERY_KIND = [
    "model.layers=MYS*EYY-",
    "model.hidden_size=64",
    "model.hyena={filter: [modal, medium, implicit], medium: {taps: 20, groups: 8}, implicit: {taps: 48, width: 8}}",
    "model.moe={experts: 4, size: 32, shared_size: 16}",
    "data.sequence_length=48",
    "training.global_batch_size=4",
    "training.micro_batch_size=2",
]


@pytest.fixture
def plan(capsys):
    def make(name, *overrides, devices=None, memory=None, as_json=True):
        print_plan(name, overrides, devices, memory, as_json)
        printed = capsys.readouterr().out
        return json.loads(printed) if as_json else printed

    return make


def _own_mode(plan, stage):
    return plan["stages"][stage]["with_recompute" if plan["recompute"] else "without_recompute"]


def _on_each(measure, recipes):
    return [measure(recipe) for recipe in recipes]


@pytest.mark.slow
@pytest.mark.each_megatron
def test_parameters_and_traffic_are_those_of_real_ranks(plan):
    cases = [
        [*EVERY_KIND, *layout(tensor=2, context=2, sequence=True)],
        [*EVERY_KIND, *layout(context=4, context_layout="contiguous"), "data.pack=true", "kernels.backend=torch"],
        [
            *EVERY_KIND,
            *layout(tensor=2, pipeline=2),
            "model.layers=M-S*",
            "training={recompute: true, precision: bf16}",
        ],
    ]
    measured = run_ranks(4, _on_each, real_step, [load_recipe("tiny-hybrid", case) for case in cases])
    for case, ranks in zip(cases, zip(*measured, strict=True), strict=True):
        planned = plan("tiny-hybrid", *case)
        for stage in range(planned["pipeline"]):
            assert {count for at, count, _ in ranks if at == stage} == {planned["stages"][stage]["parameters"]}

            def most(pattern, stage=stage, ranks=ranks):
                of_stage = (sent for at, _, sent in ranks if at == stage)
                return max(sum(size for group, size in sent.items() if re.match(pattern, group)) for sent in of_stage)

            traffic = _own_mode(planned, stage)["traffic"]
            assert traffic["tensor"] == most("TENSOR_|EXPERT_TENSOR_AND_MODEL|EXPERT_TENSOR_PARALLEL"), case
            assert traffic["context"] == most("CONTEXT_"), case
            assert traffic["pipeline"] == most("PIPELINE|EMBEDDING_"), case
            assert traffic["data"] <= most("DATA_") <= 1.02 * traffic["data"], case  # Megatron pads its buffers


@pytest.mark.slow
def test_memory_is_near_that_of_real_ranks(plan):
    common = ["kernels.backend=torch", "model.layers=M-*-", "data.sequence_length=512", *layout(pipeline=2)]
    common.append("speed.fused_activation=false")  # a plan is for GPUs, where it would be on
    cases = [common, [*common, "training.recompute=true"]]
    measured = run_ranks(2, _on_each, real_memory, [load_recipe("tiny-hybrid", case) for case in cases])
    for case, ranks in zip(cases, zip(*measured, strict=True), strict=True):
        planned = plan("tiny-hybrid", *case)
        for stage, peak in ranks:
            memory = _own_mode(planned, stage)["memory"]
            assert memory.pop("total") == sum(memory.values()) == pytest.approx(peak, rel=0.15), (case, stage)


@pytest.mark.slow
@pytest.mark.each_megatron
def test_every_shipped_recipe_without_data_or_tokenizer(plan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    plans = {name: plan(name) for name in shipped_recipes()}
    assert plans["mamba2-130m"]["parameters"] == 128_989_632
    for name, planned in plans.items():
        stage, held = planned["stages"][0], sum(stage["parameters"] for stage in planned["stages"])
        assert planned["parameters"] <= held * planned["tensor"] < 1.001 * planned["parameters"], name
        assert stage["with_recompute"]["memory"]["activations"] < stage["without_recompute"]["memory"]["activations"]
        assert (stage["with_recompute"]["traffic"]["context"] > 0) == (planned["context"] > 1)
    assert list(tmp_path.iterdir()) == []


def test_layouts_fit_and_are_legal(plan):
    planned = plan("mamba2-2.7b", devices=4, memory="24GB")
    layouts, too_large = planned["layouts"], planned["too_large"]
    assert [entry["cost"] for entry in layouts] == sorted(entry["cost"] for entry in layouts)
    assert max(entry["memory"] for entry in layouts) <= 0.9 * 24 * 2**30 < min(entry["memory"] for entry in too_large)
    assert (
        len({(e["tensor"], e["context"], e["pipeline"]) for e in layouts + too_large}) == 10
    )  # all that multiply to 4
    assert {entry["recompute"] for entry in layouts} == {False, True}
    for entry in (layouts[0], layouts[-1]):
        assert plan("mamba2-2.7b", *entry["overrides"])["memory"] == pytest.approx(entry["memory"], rel=1e-3)

    text = plan("mamba2-2.7b", devices=4, memory="24GB", as_json=False)
    assert "does not fit 24.0 GiB" in text and text.split()[-7:] == layouts[0]["overrides"]
    assert "No layout fits 1 device of 8.00 GiB" in plan("mamba2-2.7b", memory="8", as_json=False)
    assert "No layout uses 7 devices" in plan("mamba2-2.7b", devices=7, as_json=False)


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        (["parallel.tensor=3"], {}, "parallel.tensor=3 is impossible"),
        (["model.vocab_size=128"], {}, "below the tokenizer's 256"),
        (["kernels.backend=triton", "model.mamba2.state_size=512"], {}, "largest state size is 256"),
        ([], {"devices": 0}, "--devices must be from 1"),
        *(([], {"memory": text}, "--memory takes a size") for text in ("lots", "0GB", "-1", "80XB", "")),
    ],
)
def test_mistakes(plan, overrides, options, message):
    with pytest.raises(UserError, match=message):
        plan("tiny-mamba2", *overrides, **options)


def test_sizes_as_people_type_them():
    assert {parse_memory(text) for text in ("80", "80GB", "80 GiB", "80g", "81920MB", "0.078125TB")} == {80 * 2**30}


def test_memory_follows_the_compiled_switches(plan):
    settings = ["model.layers=M-", "model.vocab_size=32768", "training.precision=bf16"]
    fused, plain, deterministic = (
        _own_mode(plan("tiny-hybrid", *settings, *more), 0)["memory"]
        for more in ([], ["speed={fused_loss: false, fused_activation: false}"], ["kernels.deterministic=true"])
    )
    logits, weight_gradient = 4 * 192 * 32768, 2 * 128 * 32768  # they are one piece
    assert fused["logits"] == pytest.approx(2 * logits + weight_gradient, rel=0.02)
    assert plain["logits"] == deterministic["logits"] == pytest.approx(7 * logits, rel=0.02)
    assert plain["activations"] - fused["activations"] == 2 * (
        4 * 192 * 256 * 2
    )  # the gate's SiLU, and a copy of the value
