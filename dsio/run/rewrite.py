"""The stages that read stored shards whole: to write them anew, and to check them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec
import numpy as np

from dsio.errors import DsioError, Misfit, SchemaError
from dsio.features import schema
from dsio.features.columnar import Mask
from dsio.features.conform import conform_columns
from dsio.features.types import Columns
from dsio.run.exchange.drops import Drops
from dsio.run.stage import Attempt, Stage, Task, Written
from dsio.storage import Folder
from dsio.storage.checksums import digest
from dsio.table import files, format1, layout
from dsio.table.opening import Split
from dsio.table.records import StoredFile
from dsio.table.rows import Arrays, row_count
from dsio.table.scan import StoredShards, checked_rows
from dsio.table.writer import FragmentWriter, Target


@contextmanager
def writing(writer: FragmentWriter, attempt: Attempt) -> Iterator[None]:
    """Close the writer after the block. If that fails, none of its files stays."""
    attempt.pulse = lambda: Written(writer.fragments, []).pulse()
    try:
        yield
        writer.close()
    except BaseException:
        with suppress(DsioError):  # the rerun or `gc` takes what is left
            writer.abandon()
            attempt.site.output.delete_all(file.name for file in Written(writer.fragments, []).files())
        raise


def conformed(chunk: Arrays, stored: Columns, wanted: Columns, whose: str) -> Arrays:
    """Rows that were written already, in the final schema."""
    try:
        return conform_columns(chunk, stored, wanted, row_count(chunk))
    except Misfit as error:
        raise SchemaError(f"{whose} do not fit --features: {error}") from None


class RewriteWork(msgspec.Struct, frozen=True, gc=False):
    """Adjacent fragments."""

    split: str
    written: Written
    first: int  # the position of their first row, by which `Drops` knows it
    rows_a_shard: int  # 0 to fill each


@dataclass
class Rewrite(Stage[RewriteWork, Written]):
    """Writes fragments again with these `features`, where `target` says, without the rows in `drops`."""

    checkpoint_type = Written

    target: Target
    features: str
    drops: Drops | None = None
    phase: str = "reconciling types"

    def task(self, split: str, written: Written, first: int = 0, rows_a_shard: int = 0) -> Task[RewriteWork]:
        shards = [fragment.shard for fragment in written.fragments]
        work = RewriteWork(split, Written(written.fragments, written.stored_features), first, rows_a_shard)
        return Task(digest([shards, self._settings, split, first, rows_a_shard]), sum(it.size for it in shards), work)

    @cached_property
    def _settings(self) -> str:
        return digest([self.features, self.target.is_dict, self.drops and self.drops.files])

    def __call__(self, task: Task[RewriteWork], attempt: Attempt) -> Written:
        work, first, wanted = task.work, task.work.written.fragments[0], schema.loads(self.features)
        sizes: dict[str, int] = {}
        writer = FragmentWriter(
            replace(self.target, folder=attempt.site.output),
            work.split,
            layout.shard_number(first.shard.name),
            unit=first.unit,
            sizes=sizes,
            first_part=layout.shard_part(first.shard.name),
        )
        in_shard = 0
        with writing(writer, attempt):
            for columns, starts in self._chunks(work, wanted, sizes, attempt):
                if starts is not None or not work.rows_a_shard:
                    writer.write(columns, wanted, starts)
                    continue
                while count := min(row_count(columns), work.rows_a_shard - in_shard):
                    writer.write({name: column[:count] for name, column in columns.items()}, wanted)
                    columns = {name: column[count:] for name, column in columns.items()}
                    in_shard = (in_shard + count) % work.rows_a_shard
                    if not in_shard:
                        writer.close()
        return Written(writer.fragments, writer.stored_features)

    def _chunks(
        self, work: RewriteWork, wanted: Columns, sizes: dict[str, int], attempt: Attempt
    ) -> Iterator[tuple[Arrays, Mask | None]]:
        """Each with the rows that may begin a shard. A grouped one stays whole: its groups are no longer known."""
        output, position = attempt.site.output, work.first
        positions = range(position, position + sum(fragment.rows for fragment in work.written.fragments))
        dropped = np.sort(self.drops.among(output, positions)) if self.drops else np.zeros(0, np.int64)
        for fragment, text in zip(work.written.fragments, work.written.stored_features, strict=True):
            stored, is_first = schema.loads(text), True
            with checked_rows(output, fragment, stored) as rows:
                is_grouped, links = format1.with_receipt(output, fragment).grouped, files.read_links(output, fragment)
                sizes |= links.referenced | {file.name: file.size for file in links.media}
                for chunk in rows.chunks():
                    attempt.check_stop()
                    keep = np.ones(row_count(chunk), bool)
                    keep[dropped[slice(*dropped.searchsorted([position, position + len(keep)]))] - position] = False
                    position += len(keep)
                    if not keep.all():
                        chunk = {name: column.filter(keep) for name, column in chunk.items()}
                    if keep.any():
                        starts = (np.arange(row_count(chunk)) == 0) & is_first if is_grouped else None
                        yield conformed(chunk, stored, wanted, f"the rows in {output}/{fragment.shard.name}"), starts
                        is_first = False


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
                for shard in (shards.fragment(number).shard for number in split.rows.shards_used()):
                    found[shards.folder / shard.name] = shards.folder, shard
        return [Task(digest(url), shard.size, (folder, shard)) for url, (folder, shard) in found.items()]

    def __call__(self, task: Task[tuple[Folder, StoredFile]], attempt: Attempt) -> None:
        folder, shard = task.work
        output = attempt.site.output
        files.check_shard(output if folder.url == output.url else folder, shard)
