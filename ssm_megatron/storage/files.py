"""Writes that reach the disk, and failures that say which file and why."""

import contextlib
import errno
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from ssm_megatron.errors import UserError

# Any other number, such as a refused permission or a stale mount, says nothing about the file's content.
_ERRNOS_OF_DAMAGE = (None, errno.ENOENT, errno.EINVAL, errno.EISDIR, errno.ENOTDIR)


class DamagedError(UserError):
    """Stored files are not as they were written."""


class ChangedError(DamagedError):
    """A size or a checksum shows it. Otherwise the file may have been unreadable from the start."""


@contextlib.contextmanager
def reading(folder: Path, name: str) -> Iterator[None]:
    """Words whatever goes wrong while `name` is read. Parsing a damaged file can raise anything."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in _ERRNOS_OF_DAMAGE:
            raise UserError(f"{folder} cannot be read at {name}: {error.strerror}") from None
        reason = "it is missing" if isinstance(error, FileNotFoundError) else str(error).strip().partition("\n")[0]
        raise DamagedError(f"{folder} is damaged at {name}: {reason or type(error).__name__}") from None


def sync(path: Path) -> None:
    """Returns once a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with writing(path):  # a network file system may only now find that it is full
            os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL or not path.is_dir():  # some network file systems have no such call for folders
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """A refused write leaves as an `OSError` that names `path`.

    Python's own has no name, and `torch.save` hides it behind a failed assertion as it closes its archive.
    """
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError):
            cause = cause.__context__
        if cause is None:
            raise
        raise OSError(cause.errno, cause.strerror or str(cause), str(path)) from None


def write_file(path: Path, content: bytes) -> None:
    with writing(path):
        path.write_bytes(content)


def superseded(path: Path, folder: Path) -> Path:
    """An unused name in `folder`'s `superseded/`, for the content of `path` that is about to be replaced."""
    (shelf := folder / "superseded").mkdir(exist_ok=True)
    stem, dot, suffixes = path.name.partition(".")
    names = (shelf / f"{stem}-{number}{dot}{suffixes}" for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def write_atomically(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.partial")
    try:
        write_file(temporary, text.encode())
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync(path.parent)
