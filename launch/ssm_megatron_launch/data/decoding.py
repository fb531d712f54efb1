"""A raw file as text: decompressed and decoded, with any byte-order mark dropped and every line ending a newline."""

import codecs
import io
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from xopen import xopen

from ssm_megatron_launch.errors import UserError

Tracker = Callable[[Any], Any]  # wraps a binary file, to show how much of it has been read

_LIKE_BZIP2 = re.compile(rb"BZh(?![1-9](1AY&SY|\x17rE8P\x90))")  # its first letters, and no block or end after them
_FAULT = "\ud800"  # half of a surrogate pair, which no valid text decodes to
codecs.register_error("mark_fault", lambda error: (_FAULT, error.end))


def read_text(path: Path, block: int = 0, track: Tracker = lambda file: file, errors: str = "strict") -> Iterator[str]:
    """Line by line, or in pieces of `block` characters."""
    try:
        with (
            open(os.open(path, os.O_RDONLY), "rb", buffering=0) as file,  # nameless, so xopen goes by the content
            io.BufferedReader(track(file)) as stored,
            stored if _LIKE_BZIP2.match(stored.peek(10)) else xopen(stored, "rb", threads=0) as content,
        ):
            start = content.peek(512)  # type: ignore[attr-defined]
            text = io.TextIOWrapper(content, encoding := json.detect_encoding(start), errors)
            if start[256:262] == b"\0ustar":  # its headers would decode, and be taken for text
                raise UserError(f"{path} is a tar archive; unpack it and give the files")
            if encoding not in ("utf-8", "utf-8-sig", "utf-16"):  # a guess, which a binary file would fit too
                raise UserError(f"{path}, line 1: the zero bytes suggest {encoding.upper()}; save it as UTF-8")
            yield from iter(lambda: text.read(block), "") if block else text
    except UnicodeDecodeError as error:
        line = next((n for n, marked in enumerate(read_text(path, errors="mark_fault"), 1) if _FAULT in marked), 1)
        context = error.object[max(0, error.start - 20) : error.end]
        raise UserError(
            f"{path}, line {line}: this is not {error.encoding.upper()} text: {error.reason} at the end of "
            f"{context!r}; give the text itself, saved as UTF-8, and not a zip or Parquet file"
        ) from None
    except UserError:
        raise
    except Exception as error:  # each decompressor has its own
        raise UserError(f"cannot read {path}: {error}") from None
