"""No surprise removes rows: before a rerun drops committed ones, it says so and tags the version that has them."""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash

from dsio.errors import DatasetError, SourceError
from dsio.features import schema
from dsio.features.columnar import Ints
from dsio.features.decode import UNDECODED, RowDecoder
from dsio.features.hashing import comparable
from dsio.run.ledger import Budget
from dsio.run.runner import Runner
from dsio.run.stage import Attempt, Stage, Task
from dsio.sizes import counted
from dsio.table import tags, versions
from dsio.table.records import Fragment, Input
from dsio.table.rows import row_count
from dsio.table.scan import rows_of
from dsio.table.snapshot import Snapshot

_FILES_NAMED = 5


def _some(first: Sequence[str], count: int) -> str:
    more = f" and {count - _FILES_NAMED:,} more" if count > _FILES_NAMED else ""
    return ", ".join(first[:_FILES_NAMED]) + more


@dataclass(frozen=True)
class AutoTag:
    """Keeps a version whose values the user may not expect to lose."""

    base: Snapshot

    @property
    def _name(self) -> str:
        return f"auto-{self.base.number}"

    def create(self) -> None:
        """Just before the commit."""
        tags.create(self.base.folder, self._name, self.base.number)

    def advice(self) -> str:
        """The end of the warning."""
        free = versions.command("tag", self.base.folder, self._name, "--delete")
        return f"The tag {self._name} keeps the dataset as it was; to free its files: {free}"


@dataclass(frozen=True)
class Losses:
    """What a rerun does to the rows of `base`, as far as its inputs tell.

    Without a `limit`, it may remove no row if files are `gone`, or if later appends dropped duplicates of its rows.
    """

    base: Snapshot
    limit: Budget | None
    noun: str = ""
    gone: Sequence[Input] = ()
    changed: Sequence[str] = ()
    at_most: int = 0  # the rows of the units that the plan no longer has
    has_later_duplicates: bool = False
    used_every_file: bool = False  # no sample was filtered or rejected, so each file that is gone was in a row

    @property
    def _tag(self) -> AutoTag:
        return AutoTag(self.base)

    @cached_property
    def certain(self) -> int:
        """The rows that are known to go."""
        return sum(found.rows or 0 for found in self.gone)

    @cached_property
    def is_certain(self) -> bool:
        """Whether no others can."""
        return not self.changed and all(found.rows is not None for found in self.gone)

    def _causes(self) -> str:
        causes = []
        if self.gone:
            largest = [it.url for it in heapq.nlargest(_FILES_NAMED, self.gone, key=lambda found: found.rows or 0)]
            causes.append(
                f"the source no longer has {counted(len(self.gone), self.noun)} ({_some(largest, len(self.gone))})"
            )
        if self.changed:
            causes.append(f"{counted(len(self.changed), self.noun)} changed ({_some(self.changed, len(self.changed))})")
        return f", because {', and '.join(causes)}" if causes else ""

    def check(self, rows: int, is_upper_bound: bool = False) -> None:
        """Refuse to remove more than `max_removed` allows."""
        total = self.base.version.rows
        count = f"up to {rows:,}" if is_upper_bound else f"{rows:,}"
        what = f"this would remove {count} of the {counted(total, 'row')} in {self.base.folder}{self._causes()}"
        if self.limit and not self.limit.allows(rows, total):
            raise SourceError(
                f"{what}. That is more than --max-removed {self.limit} allows, so the dataset is unchanged"
            )
        if self.limit is None and rows and self.gone:
            raise SourceError(
                f"{what}. The dataset is unchanged. If the files are meant to be gone, give --max-removed {rows}; "
                "to add what is new and remove nothing, give --append"
            )
        if self.limit is None and rows and self.has_later_duplicates:
            raise SourceError(
                f"{what}. Later appends dropped duplicates, perhaps of these rows, and those would not come back. "
                f"Convert all sources again with --overwrite, or accept that with --max-removed {rows}"
            )

    def forecast(self, is_dry_run: bool) -> list[str]:
        """Return warnings for before any work is done. A dry run cannot count the rows later, so it refuses now."""
        self.check(self.certain)
        if is_dry_run and self.limit is None and self.gone and self.used_every_file:
            self.check(self.at_most, is_upper_bound=True)
        if self.is_certain:
            what = f"removes {counted(self.certain, 'row')}"
            return [f"this rerun {what}{self._causes()}. {self._tag.advice()}"] if self.certain else []
        what = f"may remove or change up to {counted(self.at_most, 'row')}"
        if self.certain:
            what = f"will remove {counted(self.certain, 'row')}, and {what} in all"
        outcome = "it is refused" if self.gone and self.limit is None else "a tag keeps the dataset as it was"
        return [f"this rerun {what}{self._causes()}. If it does, {outcome}"]

    def keep(self, rows: int) -> list[str]:
        """Just before the commit that removes or changes this many rows. Returns warnings."""
        if not (rows or self.certain):
            return []
        self._tag.create()
        if self.is_certain and rows <= self.certain:
            return []
        return [f"this rerun removes or changes {counted(rows, 'row')}{self._causes()}. {self._tag.advice()}"]

    def keep_splits(self, names: list[str]) -> list[str]:
        """Like `keep`, for a dataset that is saved onto its own path without these splits."""
        self._tag.create()
        return [
            f"this save removes the splits that it was not given ({_some(names, len(names))}). {self._tag.advice()}"
        ]


@dataclass
class HashRows(Stage[tuple[Fragment, str], Ints]):
    """A hash of each row of a fragment, over the columns with these `names`. A damaged shard has no rows to lose."""

    phase = "comparing old and new rows"

    names: list[str]

    def __call__(self, task: Task[tuple[Fragment, str]], attempt: Attempt) -> Ints:
        fragment, features = task.work[0], schema.loads(task.work[1])
        rows = rows_of(attempt.env.output, [fragment], features)
        rows = rows.with_columns(name for name in self.names if name in features)
        hashes: list[int] = []
        try:
            for chunk in rows.chunks():
                attempt.check_stop()
                for row in map(RowDecoder(rows.features, UNDECODED).by_row(chunk), range(row_count(chunk))):
                    hashes.append(xxhash.xxh3_64_intdigest(ascii(comparable(row)).encode()) >> 1)
        except DatasetError:
            hashes = []
        return np.array(hashes, np.int64)


def _content(fragment: Fragment) -> tuple[str, ...]:
    return tuple(part.shard.checksum for part in fragment.parts())


def count_lost_rows(runner: Runner, old: list[Fragment], old_features: str, new: list[Fragment], features: str) -> int:
    """How many rows of the `old` fragments are in none of the `new` ones. Shards with equal content are not read."""
    common = Counter(map(_content, old)) & Counter(map(_content, new))

    def differing(fragments: list[Fragment], text: str) -> list[Task[tuple[Fragment, str]]]:
        left, tasks = common.copy(), []
        for fragment in fragments:
            left[_content(fragment)] -= 1
            if left[_content(fragment)] < 0:
                tasks.append(Task(fragment.shard.name, fragment.shard.size, (fragment, text)))
        return tasks

    before, after = differing(old, old_features), differing(new, features)
    if not (before and after):
        return sum(task.work[0].rows for task in before)
    hashes = runner.complete(HashRows(list(schema.loads(old_features))), before + after)
    values, counts = np.unique(np.concatenate(hashes[: len(before)]), return_counts=True)
    remaining = np.sort(np.concatenate(hashes[len(before) :]))
    still_there = remaining.searchsorted(values, "right") - remaining.searchsorted(values)
    return int((counts - still_there).clip(0).sum())
