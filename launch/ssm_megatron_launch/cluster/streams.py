"""Standard streams that a run outlives. Ctrl-C also ends a `tee`, and a terminal can be closed."""

import io
import sys
from typing import Any

from ssm_megatron_launch.cluster.exits import say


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
    """From here on, what cannot be printed is dropped. The streams have no buffer, so signal handlers may print."""
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is not None and stream is getattr(sys, f"__{name}__"):
            stream.flush()
            raw = _BestEffortFile(stream.fileno(), "w", closefd=False)
            setattr(sys, name, io.TextIOWrapper(raw, stream.encoding, "backslashreplace", write_through=True))
