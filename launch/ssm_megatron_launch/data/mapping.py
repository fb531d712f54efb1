"""Files as arrays that hold no descriptor.

Each map of Python's keeps one open. A prefix needs several, and a process is often allowed only 1,024.
"""

import ctypes
import mmap
import os
import weakref
from typing import Literal

import numpy as np

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_LIBC.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def mapped_bytes(path: str | os.PathLike[str]) -> np.ndarray:
    """Read-only. The map lasts as long as the array or any view of it."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        address = _LIBC.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), os.fspath(path))
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, _LIBC.munmap, address, size).atexit = False
    return np.frombuffer(memoryview(memory).toreadonly(), np.uint8)


def without_descriptor(array: np.ndarray) -> np.ndarray:
    """The same values, if `np.load` mapped them."""
    if not isinstance(array, np.memmap):
        return array
    order: Literal["C", "F"] = "C" if array.flags.c_contiguous else "F"
    return np.ndarray(array.shape, array.dtype, mapped_bytes(str(array.filename)), array.offset, order=order)
