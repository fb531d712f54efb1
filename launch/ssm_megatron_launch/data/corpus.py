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

from ssm_megatron_launch.data.documents import file_format
from ssm_megatron_launch.data.indexed import read_lengths, write_index
from ssm_megatron_launch.data.preparation import token_type, write_tokens
from ssm_megatron_launch.data.tokenizers import Tokenizer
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
            unweighted += raw_files(source.path)
        else:
            corpora.append(_prepared(raw_files(source.path), data, source.weight))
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


def raw_files(name: str) -> list[Path]:
    if name == STANDARD_LIBRARY:
        return list(_standard_library())
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        raise UserError(f"{path} is a folder; list the files in it")
    if not os.path.isfile(path):
        raise UserError(f"there is no file {path}")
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
    tokenizer = data.load_tokenizer()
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
        dtype, train = token_type(tokenizer), partial / "train.bin"
        ends = write_tokens(files, train, tokenizer, data.text_key)
        total = int(ends[-1])
        held_out = min(total - 1, max(1, round(total * data.validation_fraction))) if data.validation_fraction else 0
        cut = total - held_out
        parts = {"train": (write_index(partial / "train.idx", dtype, np.append(ends[ends < cut], cut)), cut)}
        if held_out:
            # One sequence keeps the order, and the token before it lets the first be scored as well.
            with train.open("r+b") as source, (partial / "validation.bin").open("wb") as target:
                source.seek((cut - 1) * dtype.itemsize)
                shutil.copyfileobj(source, target)
                source.truncate(cut * dtype.itemsize)
            parts["validation"] = (
                write_index(partial / "validation.idx", dtype, np.array([held_out + 1])),
                held_out + 1,
            )
        (partial / "prepared.json").write_text(json.dumps({"version": PREPARED_VERSION, "parts": parts}))
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
