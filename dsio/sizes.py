"""Sizes, durations, counts and text, as people write and read them."""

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
    count = _quantity(text, _BYTES)
    return None if count is None else int(count)


def parse_seconds(text: str | float) -> float | None:
    return _quantity(text, _SECONDS)


def format_bytes(count: float) -> str:
    power = min(5, (len(str(int(count))) - 1) // 3)
    return f"{count / 1000**power:.1f} {' kMGTP'[power]}B" if power else f"{int(count)} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str, keep: str = "") -> str:
    """With escapes in place of the characters that would steer a terminal."""
    return _CONTROL.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)
