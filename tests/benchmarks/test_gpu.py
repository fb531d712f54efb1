"""The GPU section's cases and their schedule. test_proof.py rehearses them."""

import os
import sys
import time
import types

import pytest
import torch

from benchmarks import figures, gpu
from benchmarks.gpu import cases, shapes, training
from benchmarks.gpu.device import Device
from benchmarks.gpu.schedule import run_cases
from benchmarks.peers import importing
from ssm_megatron_launch.recipes import load_recipe


@pytest.fixture
def record(tmp_path):
    return figures.Record(tmp_path / "gpu.jsonl", toy=True)


def test_the_rehearsal_has_every_kind_of_case():
    assert {case.function for case in cases.real()} == {case.function for case in cases.toy()}


def _disagrees(device, name, case):
    device.agree(name, lambda: {"dx": torch.ones(4)}, lambda: {"dx": torch.full((4,), 1.1)})
    yield figures.Figure(name, case, ours=1)


def _dies(device, name, case):
    yield figures.Figure(name, case, ours=1)
    os._exit(1)


def _works(device, name, case):
    yield figures.Figure(name, case, ours=2)


@pytest.mark.slow
def test_a_failure_costs_only_its_own_case(record):
    listed = [cases.Case(function.__name__, "", function, ()) for function in (_disagrees, _dies, _works)]
    assert run_cases(record, listed, Device(), time.monotonic() + 600) == 2
    wrong, saved, died, worked = figures.read(record.path)
    assert wrong.ours is None and "Disagreement" in wrong.note and "dx" in wrong.note
    assert (saved.ours, died.ours, died.note, worked.ours) == (1, None, "failed: its process died", 2)


def test_the_deadline_stops_a_case_and_skips_the_rest(record):
    listed = [cases.Case(name, "", _works, ()) for name in ("first", "second")]
    assert run_cases(record, listed, Device(), time.monotonic() + 0.1) == 0  # no process starts that quickly
    assert [figure.note.partition(":")[0] for figure in figures.read(record.path)] == ["cut short", "skipped"]


def test_without_a_gpu_nothing_is_measured(record, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    gpu.run(figures.Record(record.path, toy=False))
    found = figures.read(record.path)
    assert {figure.name for figure in found} == {case.name for case in cases.real()}
    assert all(figure.ours is None and "no NVIDIA GPU" in figure.note for figure in found)


@pytest.mark.parametrize("shape", [s for s in vars(shapes).values() if isinstance(s, shapes.Shape) and s.recipe])
def test_shapes_are_the_recipes(shape):
    model = load_recipe(shape.recipe, ["data.path=unused", "data.tokenizer=bytes"]).model
    assert (model.hidden_size, len(model.layers)) == (shape.hidden_size, shape.depth)
    assert model.vocab_size in (None, shape.vocab_size)
    assert tuple(training.recipe_of(shape, 8192, 8).model.layer_settings()) == shape.layers


def test_a_peer_is_not_confused_with_a_drop_in(tmp_path, monkeypatch):
    (package := tmp_path / "rival").mkdir()
    (package / "inner.py").write_text("origin = 'peer'")
    (package / "outer.py").write_text("from rival.inner import origin")
    drop_in = types.SimpleNamespace(origin="drop-in")
    monkeypatch.setitem(sys.modules, "rival.inner", drop_in)
    assert importing.privately(package, ["rival.outer"])["rival.outer"].origin == "peer"
    assert sys.modules["rival.inner"] is drop_in and "rival.outer" not in sys.modules
