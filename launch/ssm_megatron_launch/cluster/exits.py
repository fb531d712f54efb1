"""Exit statuses, last words, and standard streams that a run outlives. Importing this does not wait for torch."""

import contextlib
import io
import os
import signal
import sys
from typing import Any, NoReturn

import psutil

FINISHED = 0
FAILED = 1  # worth another attempt
MISTAKE = 2  # another attempt would end the same way
STOPPED = 75  # sysexits' "try again": asked to stop, with nothing lost
ABORTED = 128 + signal.SIGINT  # told twice, and so not saved


def say(text: str) -> None:
    """In one write, so that the lines of several processes do not mix."""
    with contextlib.suppress(OSError):  # the terminal may be gone, or the log's disk full
        sys.stderr.write(f"{text}\n")
        sys.stderr.flush()


def exit_now(status: int) -> NoReturn:
    """Ends this process and its descendants. An orderly exit would wait for threads that are stuck on the network."""
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


class _BestEffortFile(io.FileIO):
    has_failed = False

    def write(self, data: Any) -> int:
        left = memoryview(data)
        try:
            while left:
                left = left[super().write(left) or 0 :]
        except OSError as error:
            is_news, self.has_failed = not self.has_failed, True
            if is_news and self.fileno() == 1:
                say(f"warning: the log cannot be written ({error.strerror}); metrics.jsonl has every step")
        return len(data)


def ignore_write_errors() -> None:
    """From here on, what cannot be printed is dropped: Ctrl-C also ends a `tee`, and a terminal can be closed.

    The streams have no buffer, so signal handlers may print.
    """
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is not None and stream is getattr(sys, f"__{name}__"):
            stream.flush()
            raw = _BestEffortFile(stream.fileno(), "w", closefd=False)
            setattr(sys, name, io.TextIOWrapper(raw, stream.encoding, "backslashreplace", write_through=True))
