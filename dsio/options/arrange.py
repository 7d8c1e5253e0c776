"""Declares the options that need all rows at once: dedupe, holdout and shuffle."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from dsio.errors import OptionError
from dsio.options.declaration import OptionGroup, Trait, option
from dsio.options.parsers import TEXT, Parser
from dsio.options.read import DEFAULT_SPLIT, check_split_name

Shares = tuple[tuple[str, float], ...]  # each held-out split, with its fraction of the rows


def _only_column(columns: list[str]) -> str:
    if len(columns) > 1:
        raise OptionError("--dedupe takes one column; for another, convert the result again")
    return columns[0]


def _shares(given: Any) -> Shares | None:
    """Parse `validation=1%,test=0.02`, or a dict, into (split, fraction) pairs. Return None if it is malformed."""
    given = ",".join(map(str, given)) if isinstance(given, list | tuple) else given
    if not isinstance(given, str | Mapping) or not given:
        return None
    pairs = given.items() if isinstance(given, Mapping) else [part.partition("=")[::2] for part in given.split(",")]
    shares: dict[str, float] = {}
    for name, share in pairs:
        number = re.fullmatch(r" *(\d*\.?\d+(?:e-\d+)?) *(%?) *", str(share))
        split = str(name).strip()
        if not number or not float(number[1]) or split in shares:
            return None
        shares[check_split_name(split)] = float(number[1]) / 100 if number[2] else float(number[1])
    if DEFAULT_SPLIT in shares:
        raise OptionError("--holdout moves rows out of train, which keeps the rest; name only the other splits")
    if round(sum(shares.values()), 9) >= 1:
        raise OptionError(f"--holdout {given} leaves nothing in train; it takes shares such as 1%, and no counts")
    return tuple(shares.items())


def _seed(value: Any) -> int | None:
    return int(value) if re.fullmatch(r"\d+", str(value)) else None


@dataclass(frozen=True, kw_only=True)
class ArrangeOptions(OptionGroup):
    topic = "Deduplicating, splitting and shuffling"
    traits = Trait.INHERITED | Trait.PERMANENT | Trait.SET_BY_SAVE

    dedupe: str | None = option(
        replace(TEXT, merge_flags=_only_column),
        "COLUMN",
        "Keep one row for each value of this column. Media is compared by its bytes.",
    )
    holdout: Shares = option(
        Parser(_shares, "splits and shares, such as validation=1%,test=1%", merge_flags=",".join, to_recipe=dict),
        "SPLIT=P%,…",
        "Move these shares of train to other splits by a stable hash, as in validation=1%,test=1%.",
        default=(),
        step="dsio.steps.sample_keys:SampleKeys",
    )
    holdout_by: str | None = option(TEXT, "COLUMN", "Hold out rows with the same value together.")
    shuffle: int | None = option(
        Parser(_seed, "a seed, which is a whole number such as 0"),
        "SEED",
        "Write each split in a random order, which this seed determines.",
        Trait.INHERITED | Trait.SET_BY_SAVE,
    )

    def check(self) -> None:
        if self.holdout_by and not self.holdout:
            raise OptionError("--holdout-by needs --holdout, such as --holdout validation=1%")


class ArrangeArguments(TypedDict, total=False):
    dedupe: str | None
    holdout: str | Sequence[str] | Mapping[str, str | float] | None
    holdout_by: str | None
    shuffle: int | None
