"""Reads raw files as documents: a text file, a JSONL line or a FASTA record is one."""

import codecs
import gzip
import io
import itertools
import json
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, cast

from ssm_megatron_launch.errors import UserError

_BLOCK = 1 << 20
_FASTA_SUFFIXES = {".fa", ".fasta", ".fna", ".faa", ".ffn", ".fas"}
_JSONL_SUFFIXES = {".jsonl", ".ndjson", ".json"}

Document = str | Iterator[str]  # whole, or in blocks that must be read before the next document is asked for


def file_format(path: Path) -> str:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return "fasta" if suffix in _FASTA_SUFFIXES else "jsonl" if suffix in _JSONL_SUFFIXES else "text"


def read_documents(path: Path, text_key: str, on_read: Callable[[int], object] = int) -> Iterator[Document]:
    """`on_read` is told of each run of bytes taken from the file."""
    kind = file_format(path)
    if kind == "text":
        yield _pieces(path, on_read, lambda text: iter(lambda: text.read(_BLOCK), ""))
        return
    lines = ((number, line) for number, line in enumerate(_pieces(path, on_read, iter), 1) if line.strip())
    yield from _fasta_records(path, lines) if kind == "fasta" else _jsonl_texts(path, lines, text_key)


def _pieces(path: Path, on_read: Callable[[int], object], cut: Callable[[IO[str]], Iterator[str]]) -> Iterator[str]:
    """Decoded, with any byte-order mark dropped and every line ending read as a newline."""
    try:
        with path.open("rb") as file:
            stream = cast(io.BufferedReader, gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file)
            wide = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            text, reported = io.TextIOWrapper(stream, "utf-16" if wide else "utf-8-sig"), 0
            for count, piece in enumerate(cut(text)):
                yield piece
                if count % 1024 == 0 or len(piece) >= _BLOCK // 64:
                    on_read(file.tell() - reported)
                    reported = file.tell()
            on_read(file.tell() - reported)
    except UnicodeDecodeError as error:
        context = error.object[max(0, error.start - 20) : error.end]
        raise UserError(
            f"{path} is not {error.encoding.upper()} text: {error.reason} at the end of {context!r}"
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {error}") from None


def _jsonl_texts(path: Path, lines: Iterator[tuple[int, str]], text_key: str) -> Iterator[Document]:
    for number, line in lines:
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {number}: not one JSON object ({error.msg})") from None
        if not isinstance(record, dict) or not isinstance(record.get(text_key), str):
            found = f"its keys are {', '.join(record)}" if isinstance(record, dict) else "it is not an object"
            raise UserError(f"{path}, line {number}: no text under the key {text_key!r}; {found}")
        try:
            record[text_key].encode()
        except UnicodeEncodeError:
            raise UserError(f"{path}, line {number}: the text has half of a surrogate pair") from None
        yield record[text_key]


def _fasta_records(path: Path, lines: Iterator[tuple[int, str]]) -> Iterator[Document]:
    """Headers are dropped, lines joined and letters put in upper case."""
    lines = ((number, line) for number, line in lines if not line.startswith(";"))
    seen_header = False
    for is_header, run in itertools.groupby(lines, lambda numbered: numbered[1].lstrip().startswith(">")):
        if is_header:
            seen_header = True
        elif not seen_header:
            raise UserError(f"{path}, line {next(run)[0]}: a FASTA file starts with a '>' header")
        else:
            yield _joined(line for _, line in run)


def _joined(lines: Iterator[str]) -> Iterator[str]:
    while batch := "".join(itertools.islice(lines, 4096)):
        yield "".join(batch.split()).upper()
