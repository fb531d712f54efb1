"""Values as people type them: 1e4, 1,000, 0,5, 10%, None, BF16."""

import re
import sys
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

_GAPS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")  # between thousands
_NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?) ?(%?)")
_SCALED = re.compile(r"(\d+(?:\.\d+)?) ?([kmgbt])(i?)", re.IGNORECASE)
_POWERS = {"k": 1, "m": 2, "g": 3, "b": 3, "t": 4}


def normalize_value(value: Any, kinds: Sequence[Any]) -> Any:
    """A single value for a key that takes `kinds`, which are types and words. Raises ValueError if it is ambiguous.

    What has no such reading is returned as it is, for the schema to refuse.
    """
    if isinstance(value, bool) and bool not in kinds:  # pydantic would read it as 0 or 1
        raise ValueError(f"cannot be {str(value).lower()}")
    if set(kinds) == {str, type(None)} and isinstance(value, str) and value.lower() in ("none", "null"):
        return None
    if isinstance(value, str) and str not in kinds:
        word = value.strip().lower()
        if word in kinds:
            return word
        if word in ("none", "null") and type(None) in kinds:
            return None
        if (int in kinds or float in kinds) and len(word) < 100:
            value = _number(value.strip(), is_count=float not in kinds)
    largest = sys.float_info.max if float in kinds else sys.maxsize
    if isinstance(value, int) and str not in kinds and abs(value) > largest:
        raise ValueError("is too large")
    return value


def misreading(value: Any, text: str, kinds: Sequence[Any]) -> str | None:
    """Why YAML's reading of `text` as `value` may not be what was meant."""
    if str in kinds and type(value) in (int, float) and str(value) != text:
        return f"is read as {value}; put quotes around it to keep {text}"
    if int in kinds and re.fullmatch(r"[1-9]\d{0,2}\.000", text):
        return f"is read as {text[:-4]}; write {text.replace('.', '')} if {text} means that"
    return None


def _number(text: str, is_count: bool) -> Any:
    if scaled := _SCALED.fullmatch(text):
        amount, power = Decimal(scaled[1]), _POWERS[scaled[2].lower()]
        decimal, binary = int(amount * 1000**power), int(amount * 1024**power)
        if scaled[3]:
            return float(amount * 1024**power)
        raise ValueError(f"is {text}, which could mean {decimal} or {binary}; write the number")
    plain = _GAPS.sub("", text).replace("\u2212", "-").replace("_", "")
    if not is_count and re.fullmatch(r"[1-9]\d{0,2},\d{3}", plain):
        whole, part = plain.split(",")
        raise ValueError(f"is {text}, which could mean {whole}{part} or {whole}.{part}; write one of those")
    for mark, point in (",.", ".,"):
        in_thousands = re.fullmatch(rf"[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})+(?:[{point}]\d+)?", plain)
        if in_thousands and ("," in plain or plain.count(".") > 1):  # a lone point is a decimal point
            plain = plain.replace(mark, "")
            break
    if not (number := _NUMBER.fullmatch(plain.replace(",", "."))) or (is_count and number[2]):
        return text
    exact = Decimal(number[1]) / (100 if number[2] else 1)
    return int(exact) if is_count and exact == int(exact) else float(exact)
