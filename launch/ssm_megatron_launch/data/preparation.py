"""Tokenizes raw files into a .bin file, streaming."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from ssm_megatron_launch.data.documents import read_documents
from ssm_megatron_launch.data.indexed import write_index
from ssm_megatron_launch.data.tokenizers import Tokenizer
from ssm_megatron_launch.errors import UserError

_BATCH_CHARACTERS = 1 << 20


def token_type(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype(np.uint16 if tokenizer.vocab_size <= 2**16 else np.int32)


def write_tokens(files: Sequence[Path], target: Path, tokenizer: Tokenizer, text_key: str) -> np.ndarray:
    """Returns where each document ends. Each ends with the end token, and empty ones are dropped."""
    dtype, ends, written = token_type(tokenizer), [0], 0
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with (
        target.open("wb") as stream,
        Progress(*columns, console=Console(stderr=True), disable=not sys.stderr.isatty()) as bar,
    ):
        task = bar.add_task("Tokenizing", total=sum(path.stat().st_size for path in files))
        for tokens in _token_runs(files, tokenizer, text_key, lambda count: bar.advance(task, count)):
            if tokens is not None:
                written += stream.write(tokens.astype(dtype).data) // dtype.itemsize
            elif written > ends[-1]:
                written += stream.write(np.array([tokenizer.eod], dtype).data) // dtype.itemsize
                ends.append(written)
    if not written:
        raise UserError(f"there is no text in {', '.join(map(str, files))}")
    return np.array(ends[1:])


def _token_runs(
    files: Sequence[Path], tokenizer: Tokenizer, text_key: str, on_read: Callable[[int], object]
) -> Iterator[np.ndarray | None]:
    """None ends a document. Documents that arrive whole are encoded in batches, which uses every core."""
    batch: list[str] = []

    def flush() -> Iterator[np.ndarray | None]:
        for tokens in tokenizer.encode_many(batch):
            yield from (tokens, None)
        batch.clear()

    waiting = 0
    for document in (document for path in files for document in read_documents(path, text_key, on_read)):
        if isinstance(document, str):
            batch.append(document)
            if (waiting := waiting + len(document) + 1) >= _BATCH_CHARACTERS:
                yield from flush()
                waiting = 0
        else:
            yield from flush()
            yield from tokenizer.encode_long(document)
            yield None
    yield from flush()


def prepare(files: Sequence[Path], prefix: str, tokenizer: Tokenizer, text_key: str, overwrite: bool) -> np.ndarray:
    """Writes `prefix`.bin and .idx, whole or not at all. Returns where each document ends."""
    targets = [Path(os.path.expanduser(prefix) + suffix) for suffix in (".bin", ".idx")]
    partials = [target.with_name(f"{target.name}.{os.getpid()}.partial") for target in targets]
    if not overwrite and (existing := [target for target in targets if os.path.exists(target)]):
        raise UserError(f"{existing[0]} exists; give --overwrite to replace it")
    try:
        targets[0].parent.mkdir(parents=True, exist_ok=True)
        ends = write_tokens(files, partials[0], tokenizer, text_key)
        write_index(partials[1], token_type(tokenizer), ends)
        targets[1].unlink(missing_ok=True)  # an old index must never describe the new tokens
        for partial, target in zip(partials, targets, strict=True):
            partial.replace(target)
    except OSError as error:
        raise UserError(f"cannot write {prefix}.bin and .idx: {error}") from None
    finally:
        for partial in partials:
            if os.path.exists(partial):
                partial.unlink()
    return ends
