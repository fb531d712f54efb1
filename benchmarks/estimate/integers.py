"""What sm_90's integer instructions compute, for many threads at once. They decide every loop and address.

A register is 32 unsigned bits in an int64, and a predicate a bool. Each function takes an instruction's modifiers and
sources, and returns its registers and then its predicates. The caller drops the bits above the 32nd.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

Value = Any  # a numpy scalar, or an array with an element for each thread
Results = tuple[Value, ...]
Modifiers = tuple[str, ...]
WORD = 0xFFFFFFFF

_COMPARISONS = {name.upper(): getattr(operator, name) for name in ("lt", "le", "eq", "ne", "ge", "gt")}
_JOINS = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}


def _signed(value: Value, modifiers: Modifiers = ()) -> Value:
    return value if "U32" in modifiers else ((value & WORD) ^ 2**31) - 2**31


def _add(modifiers: Modifiers, *terms: Value) -> Results:
    if "64" in modifiers:
        low = sum(terms[::2])
        return low, sum(terms[1::2]) + (low >> 32)
    total = sum(terms[1:], terms[0])
    return total, total >= 2**32, total >= 2**33


def _multiply_add(modifiers: Modifiers, a: Value, b: Value, c: Value, *rest: Value) -> Results:
    if "WIDE" not in modifiers and "HI" not in modifiers:
        return (sum(rest, a * b + c),)
    product = _signed(a, modifiers) * _signed(b, modifiers)
    low = sum(rest[1:], (product & WORD) + c)
    high = (product >> 32 & WORD) + rest[0] + (low >> 32)
    return (low, high, high > WORD) if "WIDE" in modifiers else (high, high > WORD)


def _shift_add(modifiers: Modifiers, a: Value, b: Value, *rest: Value) -> Results:
    if "HI" not in modifiers:
        return _add((), a << rest[0] & WORD, b, *rest[1:])
    high, shift, *carry = (_signed(a) >> 32, *rest) if "SX32" in modifiers else rest
    return _add((), (high << shift | (a & WORD) >> 32 - shift) & WORD, b, *carry)


def _funnel_shift(modifiers: Modifiers, low: Value, shift: Value, high: Value) -> Results:
    bits = 64 if modifiers[-1 - ("HI" in modifiers)].endswith("64") else 32
    shift = shift % bits if "W" in modifiers else np.minimum(shift, bits)
    if "L" in modifiers:
        return ((high << 32 | low) << shift >> 32 if "HI" in modifiers else low << shift,)
    high = _signed(high) if f"S{bits}" in modifiers else high
    if "HI" in modifiers:
        return (high >> shift,)
    return (np.where(shift < 32, (high << 32 | low) >> shift, high >> shift - 32),)


def _truth_table(a: Value, b: Value, c: Value, table: Value) -> Value:
    result = a ^ a
    for row in range(8):
        if table >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _logic(modifiers: Modifiers, a: Value, b: Value, c: Value, table: Value, other: Value = False) -> Results:
    result = _truth_table(a, b, c, table) & WORD
    return result, (result != 0) & other if "PAND" in modifiers else (result != 0) | other


def _compare(modifiers: Modifiers, a: Value, b: Value, other: Value, lower: Value = None) -> Results:
    holds = _COMPARISONS[modifiers[0]](_signed(a, modifiers), _signed(b, modifiers))
    if lower is not None:  # the upper words of a 64-bit comparison
        holds = np.where(a == b, lower, holds)
    join = _JOINS[modifiers[-1 - ("EX" in modifiers)]]
    return join(holds, other), join(~holds, other)


def _least_or_most(modifiers: Modifiers, a: Value, b: Value, least: Value) -> Results:
    return (np.where((_signed(a, modifiers) < _signed(b, modifiers)) == least, a, b),)


def _extend(modifiers: Modifiers, value: Value, bits: Value) -> Results:
    value, sign = value & (1 << bits) - 1, 1 << bits - 1
    return (value if "U32" in modifiers else (value ^ sign) - sign,)


def _permute_bytes(modifiers: Modifiers, low: Value, selectors: Value, high: Value) -> Results:
    result = 0
    for position in range(4):
        selector = selectors >> 4 * position
        byte = (high << 32 | low) >> 8 * (selector & 7) & 255
        result |= np.where(selector & 8, 255 * (byte >> 7), byte) << 8 * position
    return (result,)


def _bit_positions(modifiers: Modifiers, mask: Value) -> list[int]:
    byte = int(modifiers[0][1]) if modifiers else 0
    return [8 * byte + bit for bit in range(7) if mask >> bit & 1]


def _pack(modifiers: Modifiers, rest: Value, mask: Value, *predicates: Value) -> Results:
    for position, predicate in zip(_bit_positions(modifiers, mask), predicates, strict=True):
        rest = rest & ~(1 << position) | predicate * (1 << position)
    return (rest,)


# An integer division starts from a float's reciprocal.
def _float(bits: Value) -> Value:
    return np.asarray(bits).astype(np.uint32).view(np.float32)


def _bits(value: Value) -> Results:
    return (np.asarray(value, np.float32).view(np.uint32).astype(np.int64),)


def _truncate(modifiers: Modifiers, bits: Value) -> Results:
    whole = np.nan_to_num(_float(bits), posinf=0).astype(np.uint64).view(np.int64)
    return whole, whole >> 32


def _same(modifiers: Modifiers, *values: Value) -> Results:
    return values


OPERATIONS: dict[str, Callable[..., Results]] = {
    # Votes and shuffles of integers only tell the compiler that a warp's threads agree.
    **dict.fromkeys(("MOV", "LDC", "S2R", "S2UR", "CS2R", "R2UR"), _same),
    "VOTEU": lambda modifiers, predicate: (predicate, predicate),
    "SHFL.IDX": lambda modifiers, value, *lanes: (value, np.True_),
    **dict.fromkeys(("IADD3", "VIADD"), _add),
    "IMAD": _multiply_add,
    "LEA": _shift_add,
    "SHF": _funnel_shift,
    "LOP3": _logic,
    "PLOP3": lambda modifiers, a, b, c, *tables: tuple(_truth_table(a, b, c, table) for table in tables),
    "ISETP": _compare,
    "SEL": lambda modifiers, a, b, first: (np.where(first, a, b),),
    "VIMNMX": _least_or_most,
    "VIADDMNMX": lambda modifiers, a, b, c, least: _least_or_most(modifiers, a + b & WORD, c, least),
    "IABS": lambda modifiers, value: (abs(_signed(value)),),
    "SGXT": _extend,
    "PRMT": _permute_bytes,
    "P2R": _pack,
    "R2P": lambda modifiers, value, mask: tuple(
        value >> position & 1 == 1 for position in _bit_positions(modifiers, mask)
    ),
    "I2F": lambda modifiers, low, high=0: _bits(low + high * 2.0**32),
    "MUFU.RCP": lambda modifiers, bits: _bits(1 / _float(bits)),
    "F2I": _truncate,
}
