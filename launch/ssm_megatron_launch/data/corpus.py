"""Finds a recipe's corpora: prefixes of Megatron's .bin/.idx, and raw files, which the cache prepares."""

import hashlib
import os
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ssm_megatron_launch.data.cache import Part, cached_parts
from ssm_megatron_launch.data.documents import file_format, name_files
from ssm_megatron_launch.data.indexed import read_index, spot_check
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.recipes.schema import Data

STANDARD_LIBRARY = "builtin:python-stdlib"


class Corpus(NamedTuple):
    train: Part
    validation: Part | None
    weight: float | None
    fingerprint: str  # of the content, wherever the files are; for a prefix, only of its start
    digest: str  # of all that is read at the start of a job. Older checkpoints hold only the fingerprint
    upper_case: bool  # it is known to be nothing but sequences, which were put in upper case


def find_corpora(data: Data, vocab_size: int | None = None) -> list[Corpus]:
    """Raw files without weights form one corpus. Every other source is a corpus of its own.

    With the model's `vocab_size`, prefixes are checked against it.
    """
    keys = [f"data.path[{index}]" for index in range(len(data.path))] if len(data.path) > 1 else ["data.path"]
    found = [(_find(source.path, key), source.weight) for source, key in zip(data.path, keys, strict=True)]
    corpora, unweighted = [], []
    for source, weight in found:
        if isinstance(source, str):
            corpora.append(_split_by_document(source, data, weight, vocab_size))
        elif weight is None:
            unweighted += source
        else:
            corpora.append(_prepared(source, data, weight))
    if unweighted:
        corpora.append(_prepared(unweighted, data, None))
    return corpora


def _find(name: str, key: str) -> str | list[Path]:
    try:
        return _as_prefix(name) or raw_files(name)
    except UserError as error:
        raise UserError(f"{key}: {error}") from None


def _as_prefix(name: str) -> str | None:
    name = os.path.expanduser(name)
    prefix = name[:-4] if name.endswith((".bin", ".idx")) else name
    present = [suffix for suffix in (".bin", ".idx") if os.path.isfile(prefix + suffix)]
    if not present or (prefix == name and os.path.isfile(name)):
        return None
    if len(present) == 1:
        raise UserError(f"{prefix}{present[0]} needs its {'.idx' if present == ['.bin'] else '.bin'} file")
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


def _split_by_document(prefix: str, data: Data, weight: float | None, vocab_size: int | None) -> Corpus:
    index = read_index(prefix)
    digest = spot_check(prefix, index, vocab_size)
    lengths, fraction = index.lengths, data.validation_fraction
    held_out = max(1, round(len(lengths) * fraction)) if fraction else 0
    if held_out >= len(lengths) > 0:
        raise UserError(
            f"data.path: {prefix} has {len(lengths)} documents, and a prepared corpus is split only between documents; "
            "set data.validation_fraction=0, or give the raw files"
        )
    cut = max(0, len(lengths) - held_out)
    validation = Part(prefix, range(cut, len(lengths)), int(lengths[cut:].sum(dtype=np.int64)))
    start = hashlib.sha256(str(len(lengths)).encode())
    for suffix in (".idx", ".bin"):
        with open(prefix + suffix, "rb") as file:
            start.update(file.read(1 << 20))
    train = Part(prefix, range(cut), int(lengths[:cut].sum(dtype=np.int64)))
    _check_length(prefix, train, data)
    return Corpus(train, validation if validation.tokens > 1 else None, weight, start.hexdigest()[:32], digest, False)


def _prepared(files: Sequence[Path], data: Data, weight: float | None) -> Corpus:
    key, parts = cached_parts(files, data)
    _check_length(name_files(files), parts["train"], data)
    return Corpus(
        parts["train"], parts.get("validation"), weight, key, key, all(file_format(path) == "fasta" for path in files)
    )


def _check_length(name: str, train: Part, data: Data) -> None:
    if train.tokens <= data.sequence_length:
        raise UserError(
            f"data.path: {name} has {train.tokens} training tokens, too few for one sample of "
            f"data.sequence_length={data.sequence_length} and the token after it"
        )
