"""The computed order of samples, and the start of a job whose run or corpus is too large for an index."""

import collections
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ssm_megatron_launch.checkpointing.history import History
from ssm_megatron_launch.data import survey
from ssm_megatron_launch.data.corpus import find_corpora
from ssm_megatron_launch.data.datasets import build_datasets
from ssm_megatron_launch.data.indexed import write_index
from ssm_megatron_launch.data.order import Blend, shuffled
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.job.preflight import plan_job
from ssm_megatron_launch.recipes import load_recipe
from ssm_megatron_launch.recipes.sections.training import Training
from ssm_megatron_launch.recipes.stored import checkpoint_of
from support.ranks import run_ranks
from support.runs import layout, metrics, run

ONE_AT_A_TIME = ["training={global_batch_size: 1, micro_batch_size: 1}", "model.vocab_size=4096"]


def prefix_of(path, tokens, documents=10):
    np.asarray(tokens, np.int32).tofile(f"{path}.bin")
    write_index(Path(f"{path}.idx"), np.dtype(np.int32), np.arange(1, documents + 1) * len(tokens) // documents)
    return path


def datasets(folder, planned_steps, *overrides):
    recipe = load_recipe("tiny-mamba2", [*ONE_AT_A_TIME, "data.sequence_length=4", *overrides])
    return build_datasets(recipe, find_corpora(recipe.data), folder, planned_steps)


@given(st.integers(1, 300), st.integers(0, 2**32))
def test_a_shuffle_has_each_number_once(count, seed):
    assert sorted(shuffled(place, count, seed) for place in range(count)) == list(range(count))


def test_a_shuffle_scatters_neighbours_and_never_changes():
    places = np.array([shuffled(place, 10**9, 0) for place in range(2000)]) / 10**9
    assert np.histogram(places, 10, (0, 1))[0].min() > 150 and abs(np.corrcoef(places[1:], places[:-1])[0, 1]) < 0.1
    assert [shuffled(place, 1000, 0, 1, 2) for place in range(4)] == [941, 917, 82, 259]  # runs that resume rely on it


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=8))
def test_a_blend_keeps_its_proportions_at_every_point(weights):
    blend, given_out = Blend(weights), np.zeros(len(weights))
    for number in range(300):
        source, place = blend[number]
        assert place == given_out[source]
        given_out[source] += 1
        assert abs(given_out - (number + 1) * np.array(weights) / sum(weights)).max() <= 1.5


def test_an_epoch_repeats_no_token_and_the_next_differs(tmp_path):
    prefix = prefix_of(tmp_path / "c", range(1000))
    train, validation = datasets(tmp_path, (), f"data.path={prefix}", "training.steps=1000")
    epochs = [[train[224 * epoch + place] for place in range(224)] for epoch in range(4)]
    for samples in epochs:
        assert all((sample["labels"] == sample["tokens"] + 1).all() and sample["loss_mask"].all() for sample in samples)
        seen = sorted(token for sample in samples for token in sample["labels"].tolist())
        assert seen == list(range(seen[0], seen[0] + 896)) and seen[-1] < 900
    assert len({tuple(int(sample["tokens"][0]) // 4 for sample in samples) for samples in epochs}) == 4
    assert len({int(samples[0]["tokens"][0]) % 4 for samples in epochs}) > 1
    scored = [sample["labels"][sample["loss_mask"] > 0].tolist() for sample in validation]
    assert np.concatenate(scored).tolist() == list(range(901, 1000))


def test_a_stray_token_is_named_when_it_is_read(tmp_path):
    prefix = prefix_of(tmp_path / "c", [1] * 65 + [5000] + [1] * 34)
    train, _ = datasets(tmp_path, (), f"data.path={prefix}")
    with pytest.raises(UserError, match=r"c\.bin, document 7: the corpus holds token 5000"):
        list(train)


def _first_tokens(folder, *overrides):
    found = []
    for steps in (12, 400):
        train, _ = datasets(folder, (12,), *overrides, f"training.steps={steps}")
        found.append([int(sample["tokens"][0]) for sample in train])
    return found


@pytest.mark.each_megatron
def test_a_run_that_outgrows_its_index_keeps_its_past_and_finishes_the_epoch(tmp_path):
    a, b = prefix_of(tmp_path / "a", range(81), 1), prefix_of(tmp_path / "b", range(100, 181), 1)
    keys = f"data.path=[1, {a}, 3, {b}]", "data.validation_fraction=0"
    ((short, long),) = run_ranks(1, _first_tokens, tmp_path, *keys)
    assert long[:12] == short and collections.Counter(token < 100 for token in long) == {True: 100, False: 300}
    for first in (0, 100):
        own = [token for token in long if first <= token < first + 100]
        assert sorted(own[:20]) == list(range(first, first + 80, 4))
        assert np.diff(sorted(own[20:39])).tolist() == [4] * 18


def test_a_run_never_returns_to_the_index():
    before, now = (Training(steps=steps, global_batch_size=1, lr=0.01, warmup_steps=0) for steps in (10**8, 40))
    assert History(0, (20,)).continued(before, now, step=20).planned_steps == (20, 40)
    assert History(0, (20,)).continued(before, now, step=21).planned_steps == (20,)
    assert History(0, ()).continued(before, now, step=1).planned_steps == ()


@pytest.mark.parametrize(
    ("keys", "planned"),
    [
        (["training.steps=50"], (50,)),
        (["training.steps=50", "data.order=computed"], ()),
        (["training.steps=100000000"], ()),
        (["training.steps=100000000", "data.order=megatron"], (10**8,)),
    ],
)
def test_the_index_is_taken_while_it_is_small(tmp_path, keys, planned):
    assert plan_job(load_recipe("tiny-mamba2", [f"output={tmp_path}", *keys])).folder.history.planned_steps == planned


@pytest.mark.slow
def test_a_hundred_million_steps_start_and_resume_in_another_layout(tmp_path):
    keys = ["model.layers=M", "training={schedule: constant, warmup_steps: 0, log_every: 1}"]
    unbroken = run(tmp_path / "unbroken", *keys, "training.steps=2", "data.order=computed")
    for sizes in ({}, {"data": 2}):
        stop = "training={steps: 100000000, time_limit_minutes: 1e-9}"
        run(tmp_path / "run", *keys, stop, *layout(**sizes))
    losses = [[line["loss"] for line in lines] for lines in (metrics(tmp_path / "run"), unbroken)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
    assert not (tmp_path / "run/.sample-index").exists()


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def test_a_large_job_reads_little_of_each_shard(tmp_path):
    write_index(tmp_path / "c.idx", np.dtype(np.uint16), np.arange(1, 10_001) * 100_000)
    for number in range(100):
        os.link(tmp_path / "c.idx", tmp_path / f"{number}.idx")
        with open(tmp_path / f"{number}.bin", "wb") as file:
            file.truncate(2 * 10**9)  # a hole, which takes no room
    shards = ",".join(str(tmp_path / str(number)) for number in range(100))
    recipe = load_recipe("tiny-mamba2", [f"data.path=[{shards}]", f"output={tmp_path / 'run'}"])
    for _ in range(2):  # the first time also imports
        before = bytes_read()
        job = plan_job(recipe)
        train, validation = build_datasets(recipe, job.corpora, tmp_path, job.folder.history.planned_steps)
        assert len(train[len(train) - 1]["tokens"]) == len(validation[0]["tokens"]) == recipe.data.sequence_length
    assert bytes_read() - before < 100 * 200_000


@pytest.mark.slow
def test_a_glance_knows_a_corpus_in_old_checkpoints_and_new(tmp_path, monkeypatch):
    prefix = prefix_of(tmp_path / "c", [1, 255] * 500)
    run(tmp_path / "run", "model.layers=M", f"data.path={prefix}", "training.steps=1")
    monkeypatch.setattr(survey, "_MOST_BYTES", 0)
    recipe, checkpoint = load_recipe(tmp_path / "run/recipe.yaml"), checkpoint_of(tmp_path / "run", 1)
    (checkpoint / "manifest.json").unlink()
    for as_released in (False, True):
        if as_released:
            description = json.loads((checkpoint / "checkpoint.json").read_text())
            del description["corpora"][0]["glance"]
            (checkpoint / "checkpoint.json").write_text(json.dumps(description))
        prefix_of(prefix, [2, 255] * 500)
        with pytest.raises(UserError, match="give other tokens"):
            plan_job(recipe)
        prefix_of(prefix, [1, 255] * 500)
        job = plan_job(recipe)
        assert job.start == 1 and list(job.corpora[0].marks) == ["glance"]
