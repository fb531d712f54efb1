"""What the decode steps' kernels share.

A row with a negative slot gives zero, and one with a slot beyond the cache NaN. Neither touches a state.
"""
# mypy: allow-untyped-defs

import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import helper, rounded


@helper
def slot_of(slots, row, slot_count):
    """The slot, whether it is in the cache, and what the row gives if not."""
    slot = row
    if slots is not None:
        slot = tl.load(slots + row).to(tl.int64)
    active = (slot >= 0) & (slot < slot_count)
    return tl.where(active, slot.to(tl.int32), 0).to(tl.int64), active, tl.where(slot < 0, 0.0, float("nan"))


@helper
def floats(pointers, mask):
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@helper
def put(pointers, values, mask):
    tl.store(pointers, rounded(values, pointers.dtype.element_ty), mask=mask)
