"""Keeps a second job out of a run folder. The system holds the lock, so it ends with its process, however that ends."""

import contextlib
import errno
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from ssm_megatron_launch.cluster.exits import say
from ssm_megatron_launch.errors import UserError

_PATIENCE = 2.0  # seconds; a job that was just killed may still be closing its files
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder if needed. The file stays, since removing it would let two jobs lock two files."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        _acquire(descriptor, folder)
        with contextlib.suppress(OSError):  # only for the message below; a full disk may yet be cleared
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
        yield
    finally:
        os.close(descriptor)


def _acquire(descriptor: int, folder: Path) -> None:
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if time.monotonic() > deadline:
                holder = os.pread(descriptor, 200, 0).decode(errors="replace") or "unknown process"
                advice = "Stop it, or choose another output"
                raise UserError(f"{folder} is in use by another job ({holder}). {advice}") from None
            time.sleep(0.05)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            say(f"warning: {folder} cannot be locked ({error.strerror}), so start no second job")
            return
