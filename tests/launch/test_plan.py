"""`plan`, against real ranks."""

import json
import re
import shlex

import pytest

from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.job.switches import check_switches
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
    def make(name, *overrides, devices=None, memory=None, as_json=True, **options):
        print_plan(name, overrides, devices, memory, as_json, **options)
        printed = capsys.readouterr().out
        return json.loads(printed) if as_json else printed

    return make


def _own_mode(plan, stage):
    return plan["stages"][stage]["with_recompute" if plan["recompute"] else "without_recompute"]


def _on_each(measure, recipes):
    return [measure(recipe) for recipe in recipes]


@pytest.mark.slow
@pytest.mark.each_megatron(thorough=True)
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
        [
            *EVERY_KIND,
            *layout(pipeline=2, virtual_pipeline=2, data=2, expert=2),
            "model.layers=MEM*E-M",
            "parallel.stage_layers=[1, 3, 1, 2]",
            "training={recompute: [moe], micro_batch_size: 1}",
        ],
        [*EVERY_KIND, *layout(tensor=2, data=2, expert=4, sequence=True), "model.layers=ME", "training.optimizer=muon"],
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
            counts = "|EXPERT_TENSOR_AND_MODEL" * (planned["expert"] == 1)
            assert traffic["tensor"] == most(f"TENSOR_|EXPERT_TENSOR_PARALLEL{counts}"), case
            assert traffic["context"] == most("CONTEXT_"), case
            if "training.optimizer=muon" in case:  # its sends look like a pipeline's
                assert traffic["muon"] == pytest.approx(most("PIPELINE"), rel=0.1), case
            else:
                assert (traffic["pipeline"], traffic["muon"]) == (most("PIPELINE|EMBEDDING_"), 0), case
            assert traffic["expert"] == pytest.approx(most("EXPERT_MODEL"), rel=0.15), case  # real routers are uneven
            assert traffic["data"] <= most("(EXPERT_)?DATA_") <= 1.02 * traffic["data"], (
                case
            )  # Megatron pads its buffers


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
        if planned["expert"] == 1:
            assert planned["parameters"] <= held * planned["tensor"] < 1.001 * planned["parameters"], name
        assert stage["with_recompute"]["memory"]["activations"] < stage["without_recompute"]["memory"]["activations"]
        assert (stage["with_recompute"]["traffic"]["context"] > 0) == (planned["context"] > 1)
    assert list(tmp_path.iterdir()) == []


def _pasted(text):
    return [shlex.split(line) for line in text.splitlines() if line.lstrip().startswith("parallel.")]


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
    assert text.startswith("The fastest layouts for 4 devices of 24.0 GiB\n") and "does not fit" not in text
    assert _pasted(text) == [entry["overrides"] for entry in [*layouts[:5], layouts[0]]]
    assert "does not fit 24.0 GiB" in plan("mamba2-2.7b", memory="24GB", as_json=False)
    assert "No layout fits 1 device of 8.00 GiB" in plan("mamba2-2.7b", memory="8", as_json=False)
    assert "No layout uses 67 devices" in plan("mamba2-2.7b", devices=67, as_json=False)


def test_overrides_replace_any_layout_with_one_that_train_accepts(plan):
    own = layout(pipeline=2, virtual_pipeline=2, data=2, expert=2)
    own += ["model.layers=MEME-", "parallel.stage_layers=[1, 1, 1, 2]", "training.recompute=[moe]"]
    own += ["training={global_batch_size: 8, micro_batch_size: 1}", "speed.overlap_gather=true"]
    layouts = plan("tiny-moe", *own, devices=2)["layouts"]
    assert {(entry["context"], entry["data"]) for entry in layouts} == {(2, 1), (1, 2)}  # the rest gather nothing
    for entry in layouts:
        check_switches(recipe := load_recipe("tiny-moe", [*own, *entry["overrides"]], world_size=2))
        assert (recipe.parallel.expert, recipe.training.recompute) == (entry["expert"], False)
    text = plan("tiny-moe", *own, "parallel.data=3", devices=2, as_json=False)  # which is impossible, and replaced
    assert _pasted(text)[:-1] == [entry["overrides"] for entry in layouts]


def test_short_of_memory_it_spreads_the_experts_and_recomputes_some_kinds(plan):
    own = ["model.moe={experts: 64, size: 1024}", "data.sequence_length=2048", *layout(data=2)]
    own += ["training={global_batch_size: 2, micro_batch_size: 1}"]
    too_little = plan("tiny-moe", *own, "parallel.expert=2")["memory"] / 0.901
    text = plan("tiny-moe", *own, memory=f"{too_little / 1024}KB", as_json=False)
    (found,) = {tuple(words) for words in _pasted(text) if "parallel.data=2" in words}
    pasted = plan("tiny-moe", *own, *found)
    assert (pasted["expert"], len(pasted["recomputed_kinds"])) == (2, 1) and pasted["memory"] <= 0.9 * too_little


@pytest.mark.each_megatron
def test_a_plan_leaves_nothing_behind_for_a_deeper_model(plan):
    assert plan("tiny-moe", "model.layers=E")["memory"] < plan("tiny-moe", "model.layers=M-SYE")["memory"]


def test_times_and_host_memory(plan):
    usual, quick = (plan("mamba2-2.7b", "parallel.data=16", tflops=rate) for rate in (None, 800.0))
    arithmetic = usual["flops"]["step"] / (16 * 400e12)
    assert arithmetic < usual["step_seconds"] < 2 * arithmetic
    assert usual["step_seconds"] - quick["step_seconds"] == pytest.approx(arithmetic / 2, rel=0.02)
    assert usual["days"] * 86_400 / usual["step_seconds"] == pytest.approx(
        usual["tokens"]["run"] / usual["tokens"]["step"]
    )
    assert plan("mamba2-2.7b", "parallel.data=16", network=1.0)["step_seconds"] > usual["step_seconds"]

    split = plan("mamba2-2.7b", *layout(tensor=2, data=8), node_devices=4)
    assert split["node_host_memory"] == 4 * split["host_memory"] == 4 * usual["host_memory"] == 4 * 4 * 50288 * 2560
    saving = plan("mamba2-2.7b", "parallel.data=16", "checkpoint.background=true")
    assert saving["host_memory"] == pytest.approx(14 * saving["parameters"] / 16, rel=1e-3)


def test_the_released_json_keeps_its_keys(plan):
    planned = plan("tiny-mamba2", devices=1)
    sizes = {"tensor", "context", "pipeline", "data", "sequence", "micro_batch_size", "recompute", "memory"}
    totals = {"parameters", "backend", "micro_batches", "tokens", "flops", "stages", "too_large"}
    assert (planned["version"], planned["devices"], planned["device_memory"]) == (1, 1, None)
    assert planned.keys() > sizes | totals and planned["layouts"][0].keys() > sizes | {"cost", "overrides"}
    assert plan("tiny-mamba2", "training.recompute=[mamba2]")["recompute"] is True


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        (["parallel.tensor=3"], {}, "parallel.tensor=3 is impossible"),
        (["model.vocab_size=128"], {}, "below the tokenizer's 256"),
        (["kernels.backend=triton", "model.mamba2.state_size=512"], {}, "largest state size is 256"),
        ([], {"devices": 0}, "--devices must be from 1"),
        ([], {"top": 0}, "--top must be from 1"),
        *(([], {"tflops": rate}, "--tflops must be from 0.001") for rate in (0.0, float("nan"), float("inf"))),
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
