import bz2
import gzip
import io
import lzma
import os
import tarfile

import pytest
import torch
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from soak._jobs import run_job
from ssm_megatron_launch.data.corpus import find_corpora
from ssm_megatron_launch.data.datasets import build_datasets
from ssm_megatron_launch.data.preparation import prepare
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.job.preflight import plan_job
from ssm_megatron_launch.recipes import load_recipe
from support.ranks import run_ranks
from support.runs import layout, run


def recipe_for(path, *overrides):
    return load_recipe("tiny-mamba2", [f"data.path={path}", "data.sequence_length=4", *overrides])


def documents(part):
    dataset = IndexedDataset(part.prefix)
    return [bytes(dataset[index].tolist()) for index in part.sequences]


def tar_archive(compression):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode=f"w:{compression}") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return content.getvalue()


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
        ("é a.JSONL", '\ufeff{"text": "one"}\r\n \r\n\ufeff{"text": "two"}\r\n'.encode(), ["one", "two"]),
        ("a.fna.gz", gzip.compress("\n; note\n>a\rac gt\rAC".encode("utf-16")), ["ACGTAC"]),
        ("a.jsonl.gz", gzip.compress(b'{"text": "one"}\n{"text": "two"}\n'), ["one", "two"]),
        ("a.fa", b">first\nACGT\nac\n\n>empty\n>second x\r\nGG\r\n", ["ACGTAC", "GG"]),
        ("a.txt", gzip.compress(b"one\n") + gzip.compress(b"two"), ["one\ntwo"]),
        ("a.txt.gz", b"unzipped by a browser", ["unzipped by a browser"]),
        ("a.jsonl.xz", lzma.compress(b'{"text": "one"}\n{"text": "two"}\n'), ["one", "two"]),
        ("a.fa.bz2", bz2.compress(b">a\nacgt\nAC"), ["ACGTAC"]),
        ("a.txt", b"BZh9 begins a bzip2 file", ["BZh9 begins a bzip2 file"]),
        ("a.txt", bz2.compress(b"") + bz2.compress(b"after nothing"), ["after nothing"]),
        ("a.fa.zst", b"(\xb5/\xfd \nQ\0\0>a\nacgt\nAC", ["ACGTAC"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_documents_of_each_format(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    (corpus,) = find_corpora(recipe_for(tmp_path / name, "data.validation_fraction=0").data)
    assert documents(corpus.train) == [text.encode() + b"\xff" for text in expected]
    assert corpus.validation is None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"one\r\ntwo\rcaf\xe9 au lait", r"a\.txt, line 3: this is not UTF-8 text"),
        ("a.fa.gz", gzip.compress(b">a\n" + b"ACGTACGT\n" * 200_000 + b">\xe9\n"), "line 200002: this is not UTF-8"),
        ("a.txt", "one\ntwo".encode("utf-16")[:-1], "line 2: this is not UTF-16"),
        ("a.txt", "plain text".encode("utf-16-le"), "line 1: the zero bytes suggest"),
        ("a.fa", ">a\nACGT".encode("utf-32"), "line 1: the zero bytes suggest"),
        ("a.txt", "\ufffd is valid\n".encode() + b"caf\xe9", "line 2: this is not UTF-8"),
        ("a.tar.xz", tar_archive("xz"), r"a\.tar\.xz is a tar archive"),
        ("a.tgz", tar_archive("gz"), r"a\.tgz is a tar archive"),
        ("a.txt.xz", lzma.compress(b"text")[:-9], "cannot read"),
        ("a.txt.gz", gzip.compress(b"text")[:10] + b"\xff" * 20, "cannot read"),
        ("a.fa", b">a\nACGT\nAC>b\nGG", "line 3: part of a sequence stands before a '>' header"),
        ("a.fa", ">a\nACGT\n\ufeff>b\nGG".encode(), "line 3: a byte-order mark stands before"),
        ("a.jsonl", b'{"text": null}', "line 1: no text under the key 'text'; it holds null"),
        ("a.jsonl", b"[" * 100_000, "line 1: its JSON is nested too deeply"),
        ("a.txt", b"", "there is no text"),
        ("a.txt", b"abc", r"a\.txt has 3 training tokens, too few for one sample"),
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


@pytest.mark.parametrize(
    ("suffix", "size", "message"),
    [
        (".bin", 100, "corpus.bin is cut short: it has 100 bytes, and its index describes 360"),
        (".bin", 0, "corpus.bin is cut short: it has 0 bytes"),
        (".idx", 100, "corpus.idx is cut short: it has 100 bytes, and its header describes 242"),
        (".idx", 0, "corpus.idx is not the index"),
    ],
)
def test_truncated_prefix_is_explained(tmp_path, suffix, size, message):
    prefix = write_prefix(tmp_path / "corpus", [[1] * 9] * 10)
    os.truncate(prefix.with_suffix(suffix), size)
    with pytest.raises(UserError, match=message):
        find_corpora(recipe_for(prefix).data)


def _read_to_the_refusal(recipe, folder):
    with pytest.raises(UserError) as caught:
        _samples(recipe, folder)
    return str(caught.value)


@pytest.mark.each_megatron
@pytest.mark.parametrize("token", [256, -2])
def test_token_outside_the_vocabulary_is_named_at_the_start_or_when_read(tmp_path, token):
    prefix = write_prefix(tmp_path / "corpus", [[255] * 9] * 6 + [[token] + [1] * 8] + [[0] * 9] * 3)
    message = f"corpus.bin, document 7: the corpus holds token {token}, but the vocabulary has 256"
    with pytest.raises(UserError, match=message):
        plan_job(recipe_for(prefix))
    assert message in run_ranks(1, _read_to_the_refusal, recipe_for(prefix), tmp_path)[0]


def test_fingerprints_are_those_that_released_checkpoints_hold(tmp_path):
    (raw := tmp_path / "a.fa").write_bytes(b">a\r\nacgtACGT\r\n>b\r\nGGCC\r\n")
    data = recipe_for(f"[{tmp_path / 'prefix'}, {raw}]").data
    prepare([raw], str(tmp_path / "prefix"), data.load_tokenizer(), "text", overwrite=False)
    found = [corpus.marks["fingerprint"] for corpus in find_corpora(data)]
    assert found == ["0993e8ffe9d5ad03542c6889ae6840d9", "de0cb7597a7e955e582626187f817e23"]


def test_a_corpus_that_differs_only_far_from_its_start_is_another(tmp_path):
    settings = [f"data.path={tmp_path / 'corpus'}", "training.steps=1"]
    write_prefix(tmp_path / "corpus", [[1] * 300_000] * 4)
    run_job(folder := tmp_path / "run", settings)
    write_prefix(tmp_path / "corpus", [[1] * 300_000] * 3 + [[2] * 300_000])
    with pytest.raises(UserError, match="give other tokens"):
        plan_job(load_recipe(folder / "recipe.yaml"))


@pytest.mark.slow
def test_ranks_with_nothing_to_score_finish(tmp_path):
    (tmp_path / "a.txt").write_text("some words, " * 50)
    settings = [f"data.path={tmp_path / 'a.txt'}", "data.validation_fraction=0.005", "training.steps=1"]
    (alone,), (shared,) = run(tmp_path / "1", *settings), run(tmp_path / "4", *settings, *layout(context=2, data=2))
    assert shared["validation_loss"] == pytest.approx(alone["validation_loss"], abs=1e-4)
