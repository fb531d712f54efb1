"""Importing this module quickens Triton's interpreter, in the tests and in the ranks that they start."""

from benchmarks.quick_interpreter import quicken
from ssm_megatron.ops.backends.triton.platform import INTERPRETED

if INTERPRETED:
    quicken()
