"""The torch backend on one thread in float32, beside transformers and filter-plus-FFT."""

import ctypes
import platform

import torch

from benchmarks.cpu import operators, training
from benchmarks.figures import Record

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


def run(record: Record) -> None:
    torch.set_num_threads(1)
    keep_the_heap()
    operators.run(record)
    training.run(record)


def keep_the_heap() -> None:
    """From here on the heap only grows, so after a warm-up it has room for every temporary, as a trainer's has.

    A fresh process maps each large tensor anew. Those page faults can be over half of a peer's time.
    """
    if platform.libc_ver()[0] != "glibc":
        raise RuntimeError("the cpu section needs glibc, whose heap it can keep from shrinking")
    for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
        if not ctypes.CDLL(None).mallopt(option, value):
            raise RuntimeError(f"malloc refused option {option}")
