"""Describes the options that work across rows: dedupe, holdout and shuffle."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from dsio.errors import OptionError
from dsio.options.arrange import Shares
from dsio.schema.columnar import Ints
from dsio.sources.splits import DEFAULT_SPLIT
from dsio.values.hashing import Hashes


def in_standard_order(shares: Shares) -> Shares:
    """Sort holdout shares: validation, test, then the others by name. The order decides which rows each split gets."""
    return tuple(sorted(shares, key=lambda share: (share[0] != "validation", share[0] != "test", share[0])))


def are_same_shares(first: Mapping[str, float], second: Mapping[str, float]) -> bool:
    """Return whether two holdouts give each split the same share, in whatever order and spelling."""
    return first.keys() == second.keys() and all(math.isclose(first[split], second[split]) for split in first)


@dataclass(frozen=True)
class Arrangement:
    """Contains the dedupe, holdout and shuffle settings. It is falsy if none is set."""

    dedupe: str | None = None
    holdout: Shares = ()
    holdout_by: str | None = None
    seed: int | None = None
    # The row count of each split that is read in storage order, and whose rows must be put back in their own order.
    scattered: Mapping[str, int] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self != Arrangement()

    def fingerprint(self) -> dict[str, Any]:
        """Return the settings that are set, as part of the job's id."""
        given = {"dedupe": self.dedupe, "holdout": self.holdout or None, "by": self.holdout_by, "shuffle": self.seed}
        return {name: value for name, value in given.items() if value is not None}

    def exchanges(self, split: str) -> bool:
        """Return whether a split's rows must be reordered through exchange files, for a shuffle or as `scattered`."""
        return self.seed is not None or split in self.scattered

    def targets(self, split: str) -> list[str]:
        """Return the splits that a source split's rows may end up in: the holdouts if it is train, then itself."""
        return [*(name for name, _ in self.holdout if split == DEFAULT_SPLIT), split]

    def held_out(self, keys: Hashes) -> Ints:
        """Assign rows to splits pseudo-randomly by their `keys`. Return each row's index into `targets`.

        Each split draws with its own hash, so a later holdout takes its full share of what an earlier one left.
        """
        targets, left = np.full(len(keys), len(self.holdout)), 1.0
        for number, (split, share) in enumerate(self.holdout):
            draws = np.array([xxhash.xxh3_64_intdigest(split.encode(), key) for key in keys.tolist()], np.uint64)
            targets[(targets > number) & (draws / 2**64 < share / left)] = number
            left -= share
        return targets

    def with_held_out(self, splits: list[str], needs_train: bool) -> list[str]:
        """Append the held-out splits to `splits`. Raise if `needs_train` is set and a holdout has no train split."""
        if self.holdout and DEFAULT_SPLIT not in splits and needs_train:
            raise OptionError(
                f"--holdout moves rows out of {DEFAULT_SPLIT}, and the source has only {', '.join(splits)}. "
                f"Give only the part for training as the source, with --split {DEFAULT_SPLIT}"
            )
        return list(dict.fromkeys([*splits, *(name for name, _ in self.holdout)]))

    def flag_naming(self, column: str) -> str | None:
        return "--dedupe" if column == self.dedupe else "--holdout-by" if column == self.holdout_by else None
