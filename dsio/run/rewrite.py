"""The stages that read stored shards whole: to write them in another schema, and to check them."""

from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from dsio.errors import DsioError, Misfit, SchemaError
from dsio.features import schema
from dsio.features.conform import conform_columns
from dsio.run.stage import Attempt, Stage, Task, Written
from dsio.storage import Folder
from dsio.storage.checksums import digest
from dsio.table import files, format1, layout
from dsio.table.opening import Split
from dsio.table.records import StoredFile
from dsio.table.rows import row_count
from dsio.table.scan import StoredShards, rows_of
from dsio.table.writer import FragmentWriter, Target


class RewriteWork(msgspec.Struct, frozen=True, gc=False):
    """Adjacent fragments from one unit."""

    split: str
    written: Written


@dataclass
class Rewrite(Stage[RewriteWork, Written]):
    """Writes fragments again with these `features`, where `target` says."""

    phase = "reconciling types"
    checkpoint_type = Written

    target: Target
    features: str

    def task(self, split: str, written: Written) -> Task[RewriteWork]:
        shards = [fragment.shard for fragment in written.fragments]
        key = digest([shards, self.features, self.target.shard_folder(split)])
        work = RewriteWork(split, Written(written.fragments, written.stored_features))
        return Task(key, sum(shard.size for shard in shards), work)

    def __call__(self, task: Task[RewriteWork], attempt: Attempt) -> Written:
        output, first = attempt.site.output, task.work.written.fragments[0]
        sizes: dict[str, int] = {}
        target, number = replace(self.target, folder=output), layout.shard_number(first.shard.name)
        writer = FragmentWriter(target, task.work.split, number, unit=first.unit, sizes=sizes)
        attempt.pulse = lambda: Written(writer.fragments, []).pulse()
        try:
            self._write(task.work.written, writer, sizes, attempt)
        except BaseException:
            with suppress(DsioError):  # the rerun or `gc` takes what is left
                writer.abandon()
                output.delete_all(file.name for file in Written(writer.fragments, []).files())
            raise
        return Written(writer.fragments, writer.stored_features)

    def _write(self, written: Written, writer: FragmentWriter, sizes: dict[str, int], attempt: Attempt) -> None:
        output, wanted = attempt.site.output, schema.loads(self.features)
        for fragment, text in zip(written.fragments, written.stored_features, strict=True):
            files.check_shard(output, fragment.shard)
            fragment, links = format1.with_receipt(output, fragment), files.read_links(output, fragment)
            sizes |= links.referenced | {file.name: file.size for file in links.media}
            stored, row = schema.loads(text), 0
            for chunk in rows_of(output, [fragment], stored).chunks():
                attempt.check_stop()
                count = row_count(chunk)
                try:
                    columns = conform_columns(chunk, stored, wanted, count)
                except Misfit as error:
                    shard = f"{output}/{fragment.shard.name}"
                    raise SchemaError(f"the rows in {shard} do not fit --features: {error}") from None
                # Where its groups begin is no longer known, so a grouped shard stays whole.
                writer.write(columns, wanted, np.arange(row, row + count) == 0 if fragment.grouped else None)
                row += count
        writer.close()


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
