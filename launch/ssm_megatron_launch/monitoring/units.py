"""Quantities and tables as people read them."""

from collections.abc import Callable, Sequence


def format_bytes(count: float) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))


def format_flops(count: float) -> str:
    return _scaled(count, 1000, [f"{prefix}FLOP" for prefix in ("", *"kMGTPEZY")])


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days}d {hours:02}:{minutes:02}" if days else f"{hours}:{minutes:02}:{seconds:02}"


def format_table(title: str, rows: Sequence[Sequence[str]], align: Callable[[str, int], str] = str.ljust) -> str:
    """In plain text, which survives being pasted."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n  ".join([title, *("  ".join(map(align, row, widths)).rstrip() for row in rows)])


def _scaled(value: float, base: int, units: Sequence[str]) -> str:
    power = next((power for power in range(len(units)) if value < 999.5 * base**power), len(units) - 1)
    value /= base**power
    decimals = 0 if power == 0 or value >= 99.95 else 1 if value >= 9.995 else 2
    return f"{value:.{decimals}f} {units[power]}"
