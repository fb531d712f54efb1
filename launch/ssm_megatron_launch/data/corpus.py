"""Finds a recipe's corpora, and prepares raw files as Megatron's .bin/.idx in the user's cache."""

import hashlib
import json
import os
import shutil
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from ssm_megatron_launch.data.documents import file_format, read_documents
from ssm_megatron_launch.data.indexed import read_lengths, write_indexed
from ssm_megatron_launch.data.tokenizers import Tokenizer, load_tokenizer
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.recipes.schema import Data

STANDARD_LIBRARY = "builtin:python-stdlib"
PREPARED_VERSION = 1  # part of the cache key, so a new way of preparing never reads an old folder


class Part(NamedTuple):
    prefix: str
    sequences: range
    tokens: int


class Corpus(NamedTuple):
    train: Part
    validation: Part | None
    weight: float | None
    fingerprint: str  # of the content, wherever the files are


def find_corpora(data: Data) -> list[Corpus]:
    """Raw files without weights form one corpus. Every other source is a corpus of its own."""
    corpora, unweighted = [], []
    for source in data.path:
        if prefix := _as_prefix(source.path):
            corpora.append(_split_by_document(prefix, data.validation_fraction, source.weight))
        elif source.weight is None:
            unweighted += _raw_files(source.path)
        else:
            corpora.append(_prepared(_raw_files(source.path), data, source.weight))
    if unweighted:
        corpora.append(_prepared(unweighted, data, None))
    for corpus in corpora:
        if corpus.train.tokens <= data.sequence_length:
            raise UserError(
                f"a corpus in data.path has {corpus.train.tokens} training tokens, too few for one sample of "
                f"data.sequence_length={data.sequence_length} and the token after it"
            )
    return corpora


def _as_prefix(name: str) -> str | None:
    name = os.path.expanduser(name)
    prefix = name[:-4] if name.endswith((".bin", ".idx")) else name
    present = [suffix for suffix in (".bin", ".idx") if os.path.isfile(prefix + suffix)]
    if not present or (prefix == name and os.path.isfile(name)):
        return None
    if len(present) == 1:
        raise UserError(f"data.path: {prefix}{present[0]} needs its {'.idx' if present == ['.bin'] else '.bin'} file")
    return os.path.abspath(prefix)


def _raw_files(name: str) -> list[Path]:
    if name == STANDARD_LIBRARY:
        return list(_standard_library())
    path = Path(name).expanduser()
    if path.is_dir():
        raise UserError(f"data.path: {path} is a folder; list the files in it")
    if not path.is_file():
        raise UserError(f"data.path: there is no file {path}, and no {path}.bin with {path}.idx")
    return [path]


def _standard_library() -> Iterator[Path]:
    """The first megabyte of this Python's own modules, in alphabetical order."""
    size = 0
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        if size >= 1_000_000:
            return
        size += path.stat().st_size
        yield path


def _split_by_document(prefix: str, fraction: float, weight: float | None) -> Corpus:
    lengths = read_lengths(prefix)
    held_out = max(1, round(len(lengths) * fraction)) if fraction else 0
    if held_out >= len(lengths):
        raise UserError(
            f"{prefix} has {len(lengths)} documents, and a prepared corpus is split only between documents; "
            "set data.validation_fraction=0, or give the raw files"
        )
    cut = len(lengths) - held_out
    validation = Part(prefix, range(cut, len(lengths)), int(lengths[cut:].sum(dtype=np.int64)))
    digest = hashlib.sha256(str(len(lengths)).encode())
    for suffix in (".idx", ".bin"):  # reading a whole corpus at each start would take too long
        with open(prefix + suffix, "rb") as file:
            digest.update(file.read(1 << 20))
    train = Part(prefix, range(cut), int(lengths[:cut].sum(dtype=np.int64)))
    return Corpus(train, validation if validation.tokens > 1 else None, weight, digest.hexdigest()[:32])


def _prepared(files: Sequence[Path], data: Data, weight: float | None) -> Corpus:
    tokenizer = load_tokenizer(data.tokenizer)
    settings = [PREPARED_VERSION, tokenizer.unique_identifiers, data.text_key, data.validation_fraction]
    key = hashlib.sha256(json.dumps([*settings, *map(_describe, files)]).encode()).hexdigest()[:32]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "ssm_megatron" / "data" / key
    try:
        if not folder.is_dir():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{folder}.lock"):
                if not folder.is_dir():  # another rank or job may have made it meanwhile
                    _prepare(files, data, tokenizer, folder)
        parts = json.loads((folder / "prepared.json").read_text())["parts"]
    except OSError as error:
        raise UserError(f"cannot prepare the corpus in {folder} (XDG_CACHE_HOME moves it): {error}") from None
    found = {name: Part(str(folder / name), range(count), tokens) for name, (count, tokens) in parts.items()}
    return Corpus(found["train"], found.get("validation"), weight, key)


def _describe(path: Path) -> tuple[str, str]:
    try:
        with path.open("rb") as file:
            return file_format(path), hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def _prepare(files: Sequence[Path], data: Data, tokenizer: Tokenizer, folder: Path) -> None:
    """Megatron splits only between documents, so the two parts are written as two prefixes."""
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        dtype, lengths = np.dtype(np.uint16 if tokenizer.vocab_size <= 2**16 else np.int32), []
        with (partial / "tokens").open("wb") as stream:
            for document in (document for path in files for document in read_documents(path, data.text_key)):
                if size := sum(stream.write(tokens.astype(dtype).data) for tokens in tokenizer.encode(document)):
                    lengths.append((size + stream.write(np.array([tokenizer.eod], dtype).data)) // dtype.itemsize)
        if not lengths:
            raise UserError(f"there is no text in {', '.join(map(str, files))}")

        tokens, ends = np.memmap(partial / "tokens", dtype, "r"), np.cumsum(lengths)
        held_out = min(len(tokens) - 1, max(1, round(len(tokens) * data.validation_fraction)))
        cut = len(tokens) - held_out if data.validation_fraction else len(tokens)
        parts = {"train": (write_indexed(partial / "train", tokens, [*ends[ends < cut], cut]), cut)}
        if data.validation_fraction:
            # One sequence keeps the order, and the token before it lets the first be scored as well.
            count = write_indexed(partial / "validation", tokens[cut - 1 :], [held_out + 1])
            parts["validation"] = (count, held_out + 1)
        del tokens
        (partial / "tokens").unlink()
        (partial / "prepared.json").write_text(json.dumps({"version": PREPARED_VERSION, "parts": parts}))
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
