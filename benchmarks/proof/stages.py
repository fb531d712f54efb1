"""The process of one stage. Each appends its results to STAGE.jsonl as it goes."""

import json
import os
import sys
from pathlib import Path

from benchmarks.figures import Record

# A rehearsal has no GPU, so it runs the same checks of each operator on the interpreter.
_REHEARSED = "test_bytes_around_the_buffers_are_untouched and not gpu"
_MOST_WORKERS = 16  # each holds a CUDA context


def operators(record: Record) -> int:
    import pytest

    from benchmarks.proof import outcomes

    workers = 1 if record.toy else min(_MOST_WORKERS, len(os.sched_getaffinity(0)))
    words = ["tests/ops", "tests/parallel", "tests/mixers", *(["-k", _REHEARSED] if record.toy else ["-m", "gpu"])]
    words += [f"--numprocesses={workers}", "--dist=worksteal", "--max-worker-restart=100", "--tb=short", "--quiet"]
    return pytest.main(
        [*words, "-p", "no:cacheprovider", "-p", "benchmarks.proof.worker"], [outcomes.Saver(record.path)]
    )


def main(stage: str, output: str, toy: bool, seconds: float, data: str | None) -> int:
    record = Record(Path(output, f"{stage}.jsonl"), toy)
    if stage == "operators":
        return operators(record)
    if stage == "speed":
        from benchmarks import gpu

        gpu.run(record, seconds=seconds)
        return 0
    from benchmarks.proof import training

    return training.run(record, data or "builtin:python-stdlib", seconds)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], **json.loads(sys.argv[2])))
