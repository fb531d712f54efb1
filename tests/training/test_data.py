import gzip

import pytest
import torch
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from ssm_megatron_launch.data.corpus import find_corpora
from ssm_megatron_launch.data.datasets import build_datasets
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.recipes import load_recipe
from support.ranks import run_ranks
from support.runs import layout, run


def recipe_for(path, *overrides):
    return load_recipe("tiny-mamba2", [f"data.path={path}", "data.sequence_length=4", *overrides])


def documents(part):
    dataset = IndexedDataset(part.prefix)
    return [bytes(dataset[index].tolist()) for index in part.sequences]


def write_prefix(prefix, sequences):
    builder = IndexedDatasetBuilder(f"{prefix}.bin")
    for sequence in sequences:
        builder.add_document(sequence, [len(sequence)])
    builder.finalize(f"{prefix}.idx")
    return prefix


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "naïve\ntext".encode(), ["naïve\ntext"]),
        ("a.txt", "naïve\r\ntext".encode("utf-8-sig"), ["naïve\ntext"]),
        ("a.txt", "naïve\ntext".encode("utf-16"), ["naïve\ntext"]),
        ("a.jsonl", b'{"text": "one"}\n\n{"text": ""}\n{"text": "two\\n"}', ["one", "two\n"]),
        ("a.jsonl.gz", gzip.compress(b'{"text": "one"}\n{"text": "two"}\n'), ["one", "two"]),
        ("a.fa", b">first\nACGT\nac\n\n>empty\n>second x\r\nGG\r\n", ["ACGTAC", "GG"]),
    ],
    ids=["text", "bom-crlf", "utf-16", "jsonl", "gzip", "fasta"],
)
def test_documents_of_each_format(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    (corpus,) = find_corpora(recipe_for(tmp_path / name, "data.validation_fraction=0").data)
    assert documents(corpus.train) == [text.encode() + b"\xff" for text in expected]
    assert corpus.validation is None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"caf\xe9 au lait", "is not UTF-8 text"),
        ("a.txt", b"", "there is no text"),
        ("a.txt", b"abc", "too few for one sample"),
        ("a.jsonl", b'{"text": "one"}\n{"body": "two"}', "line 2: no text under the key 'text'; its keys are body"),
        ("a.jsonl", b'{"text": "one"}\n{"te', "line 2: not one JSON object"),
        ("a.fa", b"ACGT", "line 1: a FASTA file starts with"),
        ("a.txt.gz", gzip.compress(b"text" * 99)[:-9], "cannot read"),
        ("a.bin", b"", "needs its .idx file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_corpus_is_explained(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        find_corpora(recipe_for(tmp_path / name).data)


def test_changed_file_is_prepared_again(tmp_path):
    found = []
    for text in ("first text", "other text"):
        (tmp_path / "a.txt").write_text(text)
        found += documents(find_corpora(recipe_for(tmp_path / "a.txt").data)[0].train)
    assert found == [b"first text", b"other text"]


def _samples(recipe, folder):
    train, validation = build_datasets(recipe, find_corpora(recipe.data), folder)
    scored = [sample["labels"][sample["loss_mask"] > 0] for sample in (validation[i] for i in range(len(validation)))]
    return torch.stack([train[index]["labels"] for index in range(len(train))]), torch.cat(scored)


@pytest.mark.parametrize("seed", range(4))
def test_validation_scores_exactly_the_last_tokens(tmp_path, seed):
    (tmp_path / "a.txt").write_bytes(bytes(range(29, 128)))
    ((trained, scored),) = run_ranks(1, _samples, recipe_for(tmp_path / "a.txt", f"training.seed={seed}"), tmp_path)
    assert sorted(scored.tolist()) == [*range(119, 128), 255]
    assert trained.max() == 118


def test_weighted_prefixes_are_blended(tmp_path):
    ones, twos = (write_prefix(tmp_path / f"of-{token}", [[token] * 9] * 10) for token in (1, 2))
    ((trained, scored),) = run_ranks(1, _samples, recipe_for(f"[1, {ones}, 3, {twos}]"), tmp_path)
    assert (trained == 2).float().mean() == pytest.approx(0.75, abs=0.01)
    assert sorted(scored.tolist()) == [1] * 8 + [2] * 8


def test_truncated_prefix_is_explained(tmp_path):
    prefix = write_prefix(tmp_path / "corpus", [[1] * 9] * 10)
    prefix.with_suffix(".bin").write_bytes(b"\0" * 100)
    with pytest.raises(UserError, match="has 100 bytes, and its index describes 360"):
        find_corpora(recipe_for(prefix).data)


def test_ranks_with_nothing_to_score_finish(tmp_path):
    (tmp_path / "a.txt").write_text("some words, " * 50)
    settings = [f"data.path={tmp_path / 'a.txt'}", "data.validation_fraction=0.005", "training.steps=1"]
    (alone,), (shared,) = run(tmp_path / "1", *settings), run(tmp_path / "4", *settings, *layout(context=2, data=2))
    assert shared["validation_loss"] == pytest.approx(alone["validation_loss"], abs=1e-4)
