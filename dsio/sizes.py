"""Parses and formats sizes, durations, counts and text for people."""

import re

_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def _quantity(text: str | float, units: dict[str, int]) -> float | None:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", str(text).lower())
    return float(match[1]) * units[match[2]] if match and match[2] in units else None


def parse_bytes(text: str | float) -> int | None:
    """Return the bytes in a size such as `500MB` or `1GiB`, or None if the text is not a size."""
    count = _quantity(text, _BYTES)
    return None if count is None else int(count)


def parse_seconds(text: str | float) -> float | None:
    """Return the seconds in a duration such as `24h`, or None if the text is not a duration."""
    return _quantity(text, _SECONDS)


def format_bytes(count: float) -> str:
    """Return a size in decimal units, such as `1.5 GB`."""
    power = min(5, (len(str(int(count))) - 1) // 3)
    return f"{count / 1000**power:.1f} {' kMGTP'[power]}B" if power else f"{int(count)} B"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as `1 row` or `1,200 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str, keep: str = "") -> str:
    """Escape control characters, bidirectional overrides and surrogates for a terminal, except those in `keep`."""
    return _CONTROL.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)
