"""Reads raw files as documents: a text file, a JSONL line or a FASTA record is one."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ssm_megatron_launch.data.decoding import Tracker, read_text
from ssm_megatron_launch.errors import UserError

_BLOCK = 1 << 20  # characters
_MARK = "\ufeff"  # of byte order; files that were joined end to end have one at each start
_FASTA_SUFFIXES = {".fa", ".fasta", ".fna", ".faa", ".ffn", ".fas"}
_JSONL_SUFFIXES = {".jsonl", ".ndjson", ".json"}

Document = str | Iterator[str]  # whole, or in blocks that must be read before the next document is asked for
Lines = Iterator[tuple[int, str]]  # with their numbers


def file_format(path: Path) -> str:
    suffix = Path(re.sub(r"\.(gz|bz2|xz|zstd?)$", "", path.name.lower())).suffix
    return "fasta" if suffix in _FASTA_SUFFIXES else "jsonl" if suffix in _JSONL_SUFFIXES else "text"


def name_files(files: Sequence[Path]) -> str:
    return ", ".join(map(str, files[:3])) + (f" and {len(files) - 3} more" if len(files) > 3 else "")


def read_documents(path: Path, text_key: str, track: Tracker = lambda file: file) -> Iterator[Document]:
    kind = file_format(path)
    if kind == "text":
        yield read_text(path, _BLOCK, track)
    elif kind == "jsonl":
        yield from (text for _, text in _jsonl_texts(path, _filled(read_text(path, track=track)), text_key))
    else:
        yield from _fasta_records(path, _filled(read_text(path, track=track)))


def read_texts_by_line(path: Path, text_key: str) -> Lines:
    """What each line gives to the documents, for finding a fault in them."""
    kind = file_format(path)
    if kind == "text":
        return enumerate(read_text(path), 1)
    lines = _filled(read_text(path))
    if kind == "jsonl":
        return _jsonl_texts(path, lines, text_key)
    return ((number, _letters(line)) for number, line in lines if not line.lstrip().startswith((">", ";")))


def _filled(lines: Iterator[str]) -> Lines:
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def _jsonl_texts(path: Path, lines: Lines, text_key: str) -> Lines:
    for number, line in lines:
        try:
            yield number, _text_of(line.removeprefix(_MARK), text_key)
        except ValueError as error:
            raise UserError(f"{path}, line {number}: {error}") from None


def _text_of(line: str, text_key: str) -> str:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not one JSON object ({error.msg}, column {error.colno}); JSONL has one on each line"
        ) from None
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    if not isinstance(record, dict):
        raise ValueError(f"no text under the key {text_key!r}; it is not an object, and JSONL has one on each line")
    if text_key not in record:
        found = f"its keys are {', '.join(record)}" if record else "it is empty"
        raise ValueError(f"no text under the key {text_key!r}; {found}")
    if not isinstance(text := record[text_key], str):
        raise ValueError(f"no text under the key {text_key!r}; it holds {json.dumps(text)[:40]}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("the text has half of a surrogate pair") from None
    return text


def _fasta_records(path: Path, lines: Lines) -> Iterator[Document]:
    """Headers are dropped, lines joined and letters put in upper case."""
    lines = ((number, line) for number, line in lines if not line.startswith(";"))
    seen_header = False
    for is_header, run in itertools.groupby(lines, lambda numbered: numbered[1].lstrip().startswith(">")):
        if is_header:
            seen_header = True
        elif not seen_header:
            raise UserError(f"{path}, line {next(run)[0]}: a FASTA file starts with a '>' header")
        else:
            yield _sequence(path, run)


def _sequence(path: Path, lines: Lines) -> Iterator[str]:
    while batch := list(itertools.islice(lines, 4096)):
        letters = _letters("".join(line for _, line in batch))
        if ">" in letters:
            number, line = next((number, line) for number, line in batch if ">" in line)
            cause = "a byte-order mark" if line.startswith(_MARK) else "part of a sequence"
            raise UserError(
                f"{path}, line {number}: {cause} stands before a '>' header, as when files are joined end to end; "
                "give those files one by one"
            )
        yield letters


def _letters(text: str) -> str:
    return "".join(text.split()).upper()
