"""One plain function from a task to a receipt. Every engine runs this."""

import secrets
from collections.abc import Callable
from contextlib import suppress

import msgspec
import numpy as np
import pyarrow as pa

from dsio.errors import DsioError, Misfit, SchemaError
from dsio.features import schema, types
from dsio.features.conform import conform_columns
from dsio.features.types import Columns
from dsio.pipeline.job import Job
from dsio.pipeline.media import MediaPlacer
from dsio.pipeline.progress import Pulse
from dsio.pipeline.steps import finished_batches
from dsio.pipeline.task import Outcome, Task
from dsio.reader.rows import Rows
from dsio.reader.shard import row_count
from dsio.reader.stored import ShardRef, StoredShards
from dsio.sources.ledger import Ledger
from dsio.sources.plan import Reread, Unit
from dsio.storage import Folder
from dsio.storage.faults import retrying
from dsio.store import layout
from dsio.store.files import read_record
from dsio.store.records import Entry, Receipt, StoredFile, checksum
from dsio.store.shards import ShardWriter

_ATTEMPTS = 3


class Stopped(BaseException):
    """The job was told to stop. Not an `Exception`, so that nothing takes it for a bad sample."""


def new_writer(job: Job, split: str, number: int) -> ShardWriter:
    """Each attempt has random names, so a retried or orphaned task can only leave files that nobody names."""
    assert job.output
    folder, attempt = layout.shard_folder(split, job.format, job.is_dict), secrets.token_hex(4)
    return ShardWriter(
        job.output,
        job.format,
        job.options.shard_size,
        lambda part: layout.shard_name(folder, number, part, job.id, attempt, job.format),
    )


def _record_batch(columns: dict[str, pa.Array], features: Columns) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(list(columns.values()), schema=types.arrow_schema(features))


class UnitRun:
    def __init__(self, job: Job, task: Task, check_stop: Callable[[], None]) -> None:
        assert job.output
        self._job, self._task = job, task
        self._output: Folder = job.output
        self._ledger = Ledger(task.allowed, job.options.max_rejected, check_stop)
        self._careful = False

    @property
    def pulse(self) -> Pulse:
        return Pulse(self._ledger.counts.written, self._ledger.stored_bytes, self._ledger.counts.rejected)

    def __call__(self, one_pass: bool = False) -> Outcome:
        writer, receipt = retrying(self._write, 1 if one_pass and isinstance(self._task.work, Unit) else _ATTEMPTS)
        data = msgspec.json.encode(receipt)
        name = self._task.receipt_name
        first = self._output.storage.create(self._output / name, data)
        if first != data:  # the first receipt for a unit wins
            writer.discard()
            receipt = msgspec.json.decode(first, type=Receipt)
        return Outcome.of(self._task.unit_id, StoredFile(name, len(first), checksum(first)), receipt)

    def _write(self) -> tuple[ShardWriter, Receipt]:
        work = self._task.work
        while True:
            self._ledger.reset()
            writer = new_writer(self._job, work.split, self._task.number)
            try:
                return writer, self._convert(work, writer) if isinstance(work, Unit) else self._rewrite(work, writer)
            except BaseException as error:
                with suppress(DsioError):  # the rerun or `gc` takes what is left
                    writer.discard()
                if not isinstance(error, Reread):
                    raise
                self._careful = True

    def _convert(self, unit: Unit, writer: ShardWriter) -> Receipt:
        ledger = self._ledger
        context = self._job.context(ledger, schema.loads(self._task.features), self._careful)
        media, last_group = MediaPlacer(self._job, context), -1
        for batch in finished_batches(unit, context, media):
            starts = None
            if batch.groups is not None:
                starts, last_group = np.diff(batch.groups, prepend=last_group) != 0, batch.groups[-1]
            data = _record_batch(batch.columns, batch.features)
            ledger.stored_bytes += data.nbytes
            writer.write(data, batch.features, starts)
        writer.close()
        counts = ledger.counts
        assert counts.read == counts.written + counts.filtered + counts.rejected, counts
        return Receipt(
            split=unit.split,
            shards=writer.shards,
            details=writer.details,
            media=list(media.copied.values()),
            counts=counts,
            rejections=ledger.rejections,
            warnings=ledger.warnings,
            features=self._task.own_features or schema.dumps(context.output),
            unseen=self._job.unseen_columns(context),
            grouped=bool(self._job.options.keep_together),
        )

    def _rewrite(self, entry: Entry, writer: ShardWriter) -> Receipt:
        receipt, wanted = read_record(self._output, entry.receipt, Receipt), schema.loads(self._task.features)
        for shard, detail in zip(receipt.shards, receipt.details, strict=True):
            stored, row = schema.loads(detail.features), 0
            for chunk in Rows.all(
                StoredShards(self._output, [ShardRef(shard.name, shard.rows, shard.size, entry.receipt)], stored)
            ).chunks():
                self._ledger.check_stop()
                count = row_count(chunk)
                try:
                    data = _record_batch(conform_columns(chunk, stored, wanted, count), wanted)
                except Misfit as error:
                    raise SchemaError(
                        f"the rows in {self._output}/{shard.name} do not fit --features: {error}"
                    ) from None
                # Where its groups begin is no longer known, so a grouped shard stays whole.
                writer.write(data, wanted, np.arange(row, row + count) == 0 if receipt.grouped else None)
                row += count
                self._ledger.counts.written += count
                self._ledger.stored_bytes += data.nbytes
        writer.close()
        return msgspec.structs.replace(receipt, shards=writer.shards, details=writer.details)
