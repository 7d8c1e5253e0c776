"""Declares the options that say how shards are stored, and how an existing dataset is treated."""

import re
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from dsio.errors import OptionError
from dsio.formats import SHARD_FORMATS
from dsio.options.declaration import OptionGroup, Trait, option
from dsio.options.parsers import SWITCH, Parser, one_of
from dsio.sizes import parse_bytes

MediaMode = Literal["auto", "embed", "copy", "reference"]


@dataclass(frozen=True)
class Budget:
    """Limits how many rows may be rejected or removed, as a count or as a percentage of all rows."""

    count: int = 0
    percent: float | None = None

    def left(self, spent: int) -> int | None:
        """Return how many more rows are allowed, or None for a percentage, which can be judged only at the end."""
        return None if self.percent else self.count - spent

    def allows(self, spent: int, whole: int) -> bool:
        return 100 * spent <= self.percent * whole if self.percent else spent <= self.count

    def __str__(self) -> str:
        return f"{self.percent:g}%" if self.percent else str(self.count)


def _budget(given: Any) -> Budget | None:
    if re.fullmatch(r"\d+", str(given)):
        return Budget(int(given))
    is_percentage = re.fullmatch(r"\d+(\.\d+)? *%", str(given)) and float(given[:-1]) <= 100
    return Budget(percent=float(given[:-1])) if is_percentage else None


_BUDGET = Parser(_budget, "a count or a percentage such as 1%")


@dataclass(frozen=True, kw_only=True)
class WriteOptions(OptionGroup):
    topic = "Writing the dataset"

    format: str | None = option(
        one_of(SHARD_FORMATS),
        "|".join(SHARD_FORMATS),
        "Write shards in this format. The default is the format of the dataset in OUT, or arrow for a new one.",
    )
    media: str = option(
        one_of(["auto", "embed", "copy", "reference"]),
        "MODE",
        "Choose how media is stored. embed puts its bytes in the shards, copy puts each file once under media/, and "
        "reference stores its path or URL. The default, auto, stores the path of a local file, and otherwise bytes.",
        Trait.INHERITED | Trait.SET_BY_SAVE,
        default="auto",
    )
    shard_size: int = option(
        Parser(lambda value: parse_bytes(value) or None, "a size such as 500MB"),
        "SIZE",
        "Limit each shard to this size. The default is 500MB.",
        Trait.INHERITED | Trait.SET_BY_SAVE,
        default=500_000_000,
    )
    mode: str = option(
        one_of(["create", "append", "overwrite"]),
        "MODE",
        "Create a dataset (the default), append to it, or overwrite it. The flags are --append and --overwrite.",
        default="create",
    )
    recipe: bool = option(
        SWITCH,
        None,
        "An append reuses the options that made the dataset. With --no-recipe, it uses only the options given.",
        default=True,
        flag="--no-recipe",
    )
    if_changed: str = option(
        one_of(["refuse", "replace", "add", "skip"]),
        "ACTION",
        "Choose what an append does with a source file that has changed since it was ingested: "
        "refuse (the default), replace its rows, add its rows beside the old ones, or skip it.",
        default="refuse",
    )
    discard_edits: bool = option(SWITCH, None, "Allow --overwrite to undo updates and deletes.")
    max_rejected: Budget = option(
        _BUDGET, "N|P%", "Skip and record up to this many bad samples. The default is 0.", default=Budget()
    )
    max_removed: Budget | None = option(
        _BUDGET, "N|P%", "Allow a rerun to remove this many rows. By default, it is refused if source files are gone."
    )
    keep_old: bool = option(SWITCH, None, "Keep replaced shards for running readers, until dsio gc.")
    fsync: bool = option(SWITCH, None, "Flush local files to disk before the commit.")
    dry_run: bool = option(SWITCH, None, "Show what the command would do, and write nothing.")

    def check(self) -> None:
        if self.discard_edits and self.mode != "overwrite":
            raise OptionError("--discard-edits goes only with --overwrite")


class ShardArguments(TypedDict, total=False):
    """Declares the keyword arguments for writing shards, which `load_dataset` takes too."""

    format: str | None
    media: MediaMode | None
    shard_size: int | str | None
    mode: Literal["create", "append", "overwrite"] | None
    max_rejected: int | str | None
    keep_old: bool | None
    fsync: bool | None


class WriteArguments(ShardArguments, total=False):
    recipe: bool | None
    if_changed: Literal["refuse", "replace", "add", "skip"] | None
    discard_edits: bool | None
    max_removed: int | str | None
    dry_run: bool | None
