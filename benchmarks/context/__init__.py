"""Context parallelism on CPU ranks, beside stock Megatron's all-to-all running on our kernels."""

import os

from benchmarks.context.ranks import start_server
from benchmarks.figures import Record


def run(record: Record) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["ASCEND_RT_VISIBLE_DEVICES"] = ""
    start_server()
    from benchmarks.context import delta, kept, long_sequence, scaling, speed, tables, traffic  # these import Megatron

    for part in (traffic, delta, tables, speed, scaling, long_sequence, kept):
        part.run(record)
