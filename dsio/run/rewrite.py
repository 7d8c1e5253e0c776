"""The stages that read stored shards whole: to write them anew, and to check them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec
import numpy as np

from dsio.errors import DatasetError, DsioError, SchemaError, TypeMismatch
from dsio.features import schema
from dsio.features.columnar import Mask
from dsio.features.conform import conform_columns
from dsio.features.types import Columns
from dsio.run.exchange.drops import Drops
from dsio.run.runner import Runner
from dsio.run.stage import Attempt, Stage, Task, WriteResult
from dsio.storage import Folder
from dsio.storage.checksums import digest
from dsio.table import files, format1, layout
from dsio.table.opening import Split
from dsio.table.records import Fragment, StoredFile, TableMetadata
from dsio.table.rows import Arrays, row_count
from dsio.table.scan import StoredShards, checked_rows
from dsio.table.snapshot import Snapshot
from dsio.table.writer import FragmentWriter, WriteTarget

_JOINED_FILL = 0.95  # of the ceiling, up to which grouped fragments are joined; their size as written again may differ


@contextmanager
def writing(writer: FragmentWriter, attempt: Attempt) -> Iterator[None]:
    """Close the writer after the block. If that fails, none of its files stays."""
    attempt.heartbeat = lambda: WriteResult(writer.fragments, []).heartbeat()
    try:
        yield
        writer.close()
    except BaseException:
        with suppress(DsioError):  # the rerun or `gc` takes what is left
            writer.abandon()
            attempt.env.output.delete_all(file.name for file in WriteResult(writer.fragments, []).files())
        raise


def conformed(chunk: Arrays, stored: Columns, wanted: Columns, whose: str) -> Arrays:
    """Rows that were written already, in the final schema."""
    try:
        return conform_columns(chunk, stored, wanted, row_count(chunk))
    except TypeMismatch as error:
        raise SchemaError(f"{whose} do not fit --features: {error}") from None


def placeholder(
    runner: Runner, target: WriteTarget, base: Snapshot | None, split: str, metadata: TableMetadata
) -> Fragment:
    """The shard of a split without rows, which holds only the schema. That of `base` is kept where it fits."""
    if base and split in base.version.splits and not base.version.splits[split].rows:
        unrelated = {"info": metadata.info, "updated": metadata.updated, "maps": metadata.maps}
        is_alike = msgspec.structs.replace(base.version.metadata, **unrelated) == metadata
        with suppress(DatasetError):
            (old,) = base.fragments(split)
            if is_alike and not files.not_whole(base.folder, [old.shard]):
                return old
    runner.start()
    return FragmentWriter(target, split, 0).write_empty(schema.loads(metadata.features))


def writer_in_place_of(fragment: Fragment, target: WriteTarget, split: str, sizes: dict[str, int]) -> FragmentWriter:
    """Its shards' names sort where the fragment's does."""
    name = fragment.shard.name
    number, part = layout.shard_number(name), layout.shard_part(name)
    return FragmentWriter(target, split, number, unit=fragment.unit, sizes=sizes, first_part=part)


def group_starts(fragment: Fragment, folder: Folder) -> Callable[[int], Mask | None]:
    """Return a function that gives, for a chunk's length, the rows of the chunk at which a shard may begin.

    A grouped shard stays whole, since its groups are no longer known. Not even its first row is marked: the writer
    would hold all that follows it, to see whether it fits.
    """
    is_grouped = format1.with_receipt(folder, fragment).grouped
    return lambda rows: np.zeros(rows, bool) if is_grouped else None


class RewriteWork(msgspec.Struct, frozen=True, gc=False):
    """Adjacent fragments."""

    split: str
    written: WriteResult
    first: int  # the position of their first row, by which `Drops` knows it
    rows_a_shard: int  # 0 to fill each
    number: int | None  # for new shards that take no one fragment's place


@dataclass
class Rewrite(Stage[RewriteWork, WriteResult]):
    """Writes fragments again with these `features`, where `target` says, without the rows in `drops`."""

    checkpoint_type = WriteResult

    target: WriteTarget
    features: str
    drops: Drops | None = None
    phase: str = "reconciling types"

    def task(
        self, split: str, written: WriteResult, first: int = 0, rows_a_shard: int = 0, number: int | None = None
    ) -> Task[RewriteWork]:
        work = RewriteWork(split, WriteResult(written.fragments, written.stored_features), first, rows_a_shard, number)
        key = digest([work.written.files(), self._settings, split, first, rows_a_shard, number])
        return Task(key, sum(fragment.size for fragment in written.fragments), work)

    @cached_property
    def _settings(self) -> str:
        return digest(
            [self.features, self.target.is_dict, self.target.sidecar_columns, self.drops and self.drops.files]
        )

    def __call__(self, task: Task[RewriteWork], attempt: Attempt) -> WriteResult:
        work, first, wanted = task.work, task.work.written.fragments[0], schema.loads(self.features)
        sizes: dict[str, int] = {}
        target = replace(self.target, folder=attempt.env.output)
        if work.number is None:
            writer = writer_in_place_of(first, target, work.split, sizes)
        else:
            writer = FragmentWriter(target, work.split, work.number, sizes=sizes)
        in_shard = 0
        with writing(writer, attempt):
            for columns, starts in self._chunks(work, wanted, sizes, attempt, writer.close):
                if starts is not None or not work.rows_a_shard:
                    writer.write(columns, wanted, starts)
                    continue
                while count := min(row_count(columns), work.rows_a_shard - in_shard):
                    writer.write({name: column[:count] for name, column in columns.items()}, wanted)
                    columns = {name: column[count:] for name, column in columns.items()}
                    in_shard = (in_shard + count) % work.rows_a_shard
                    if not in_shard:
                        writer.close()
        return WriteResult(writer.fragments, writer.stored_features)

    def _chunks(
        self, work: RewriteWork, wanted: Columns, sizes: dict[str, int], attempt: Attempt, end_shard: Callable[[], None]
    ) -> Iterator[tuple[Arrays, Mask | None]]:
        """Yield each chunk with the rows that may begin a shard.

        `end_shard` is called before a grouped fragment that would not fit beside the rows before it.
        """
        output, position, filled = attempt.env.output, work.first, 0.0
        positions = range(position, position + sum(fragment.rows for fragment in work.written.fragments))
        dropped = np.sort(self.drops.among(output, positions)) if self.drops else np.zeros(0, np.int64)
        for fragment, text in zip(work.written.fragments, work.written.stored_features, strict=True):
            stored = schema.loads(text)
            with checked_rows(output, fragment, stored) as rows:
                starts = group_starts(fragment, output)
                lost = np.diff(dropped.searchsorted([position, position + fragment.rows]))[0]
                size = fragment.size * (1 - lost / max(1, fragment.rows))
                if starts(0) is not None and filled + size > _JOINED_FILL * self.target.shard_size:
                    end_shard()
                    filled = 0
                filled += size
                sizes |= files.read_links(output, fragment).sizes()
                for chunk in rows.chunks():
                    attempt.check_stop()
                    keep = np.ones(row_count(chunk), bool)
                    keep[dropped[slice(*dropped.searchsorted([position, position + len(keep)]))] - position] = False
                    position += len(keep)
                    if not keep.all():
                        chunk = {name: column.filter(keep) for name, column in chunk.items()}
                    if keep.any():
                        whose = f"the rows in {output}/{fragment.shard.name}"
                        yield conformed(chunk, stored, wanted, whose), starts(row_count(chunk))


class CheckShards(Stage[tuple[Folder, StoredFile], None]):
    """Before a stored dataset is saved anew. A unit may read a few rows of many shards, so it cannot do this itself."""

    phase = "checking the stored shards"

    @staticmethod
    def tasks(splits: list[Split]) -> list[Task[tuple[Folder, StoredFile]]]:
        """One for each shard that holds any of these rows, if dsio has its checksum."""
        found = {}
        for split in splits:
            shards = split.rows.shards
            if isinstance(shards, StoredShards) and split.version:
                for part in (part for number in split.rows.shards_used() for part in shards.fragment(number).parts()):
                    found[shards.folder / part.shard.name] = shards.folder, part.shard
        return [Task(digest(url), shard.size, (folder, shard)) for url, (folder, shard) in found.items()]

    def __call__(self, task: Task[tuple[Folder, StoredFile]], attempt: Attempt) -> None:
        folder, shard = task.work
        output = attempt.env.output
        files.check_shard(output if folder.url == output.url else folder, shard)
