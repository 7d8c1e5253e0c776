"""A version as WebDataset tars, with the index files that wids, open_clip and Energon look for."""

import hashlib
import json
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import numpy as np

from dsio.errors import DatasetError, OptionError, TypeMismatch, no_such_split
from dsio.features import schema, types
from dsio.features.decode import UNDECODED, MediaAccess, RowDecoder
from dsio.features.media.encoded import DISK
from dsio.features.types import Video
from dsio.formats.webdataset import END_OF_TAR, RECORD, Export, ExportedTar, Fields, tar_blocks
from dsio.run.engines import EngineChoice
from dsio.run.export_keys import KeyPlan, SplitKeys
from dsio.run.job import WriteSettings
from dsio.run.ledger import Ledger
from dsio.run.progress import Heartbeat, Progress
from dsio.run.report import Report
from dsio.run.rewrite import CheckShards
from dsio.run.runner import open_run
from dsio.run.stage import Attempt, Stage, Task, WorkerEnv, WriteResult
from dsio.sources.batch import Batch, Origin
from dsio.sources.files import SourceFiles
from dsio.steps.interface import StepContext
from dsio.steps.media import MediaStore
from dsio.steps.place_media import PlaceMedia
from dsio.storage import Folder, Storage, urls
from dsio.storage.checksums import digest, uploading
from dsio.table import layout
from dsio.table.files import check_inside
from dsio.table.media_rule import MediaRule
from dsio.table.opening import OpenedDataset, Split
from dsio.table.records import Counts, StoredFile
from dsio.table.rows import Rows, even_share, row_count
from dsio.table.scan import checked_chunks

_ROWS_WEIGHED = 16
_FILL = 0.9
_ENERGON = ".nv-meta"
_ENERGON_SPLITS = {"validation": "val"}


class TarWork(msgspec.Struct, frozen=True, gc=False):
    """Rows of one split."""

    split: str
    start: int
    stop: int
    name: str
    keys: KeyPlan


class WrittenTar(WriteResult, frozen=True, gc=False):
    """A tar, and Energon's offsets of its samples."""

    tar: ExportedTar
    written: list[StoredFile]
    fields: list[list[str]]  # the distinct sets of them among its first samples

    def other_files(self) -> list[StoredFile]:
        return self.written

    def heartbeat(self) -> Heartbeat:
        return Heartbeat(self.tar.samples, self.tar.size)


@dataclass
class WriteTars(Stage[TarWork, WrittenTar]):
    """With `checks_shards`, the splits are remote, and each shard is checked as it is fetched."""

    phase = "exporting"
    checkpoint_type = WrittenTar

    splits: dict[str, Split]
    source: Storage
    checks_shards: bool

    def samples(
        self, split: str, rows: Rows, first: int, keys: KeyPlan, checks: bool
    ) -> Iterator[tuple[list[str], list[bytes]]]:
        """The fields and the blocks of each. Media that is only a path is fetched, and a segment of sound is cut."""
        folder, features = self.splits[split].folder, rows.features
        assert folder
        files = SourceFiles(self.source.options, {}, DISK)
        context = StepContext(files, media=MediaStore(trusted=("/", *urls.OBJECT_STORES, folder / "")))
        media, origin = MediaAccess(files, folder), Origin.within(f"{folder}, {split}", "row", "")
        ledger, fields, decoder = Ledger(0), Fields(features), RowDecoder(features, UNDECODED)

        def batches(start: int) -> Iterator[Batch]:
            for chunk in checked_chunks(rows) if checks else rows.chunks():
                located = {name: media.locate(column, features[name]) for name, column in chunk.items()}
                yield ledger.numbered(
                    Batch(located, features, np.arange(start, start := start + row_count(chunk)), origin)
                )

        embed = PlaceMedia(
            MediaRule("embed", folder.url), check=False, looks_up_beside_bytes=False, rejects_empty_files=False
        )
        for batch in embed.run(batches(first), context):
            for row, fault in batch.faults.items():
                raise DatasetError(f"{origin.name(batch.ids[row])} cannot be exported: {fault.reason}")
            row_at = decoder.by_row(batch.columns)
            for row, number in enumerate(batch.ids.tolist()):
                spare_key, is_repeat = keys.spare_key(number), keys.is_repeat(number)
                try:  # if some samples must save their keys, all do, since readers want the same fields in each
                    key, members = fields.sample(row_at(row), spare_key, is_repeat, keys.split_has_repeats)
                except TypeMismatch as error:
                    raise DatasetError(f"{origin.name(number)} cannot be exported: {error}") from None
                yield sorted(members), list(tar_blocks(key, members))

    def __call__(self, task: Task[TarWork], attempt: Attempt) -> WrittenTar:
        work, output = task.work, attempt.env.output
        rows = self.splits[work.split].rows.select(slice(work.start, work.stop))
        md5, offsets, field_sets = hashlib.md5(usedforsecurity=False), [0], list[list[str]]()
        attempt.heartbeat = lambda: Heartbeat(len(offsets) - 1, offsets[-1], share=len(offsets) / len(rows))
        with uploading(output.storage, output / work.name, task.weight) as tar:
            for fields, blocks in self.samples(work.split, rows, work.start, work.keys, self.checks_shards):
                attempt.check_stop()
                tar.write(data := b"".join(blocks))
                md5.update(data)
                offsets.append(tar.size)
                if len(field_sets) < 2 and fields not in field_sets:
                    field_sets.append(fields)
            tar.write(END_OF_TAR)
            md5.update(END_OF_TAR)
        with uploading(output.storage, output / f"{work.name}.idx") as index:
            index.write(np.array(offsets, "<u8").tobytes())
        written = [
            StoredFile(name, it.size, it.checksum) for name, it in ((work.name, tar), (f"{work.name}.idx", index))
        ]
        return WrittenTar([], [], ExportedTar(work.name, len(rows), tar.size, md5.hexdigest()), written, field_sets)

    def tasks(self, split: str, keys: SplitKeys, tar_size: int) -> list[Task[TarWork]]:
        """Tars of equal numbers of rows. All names must be known beforehand, so the sizes are a guess."""
        rows = self.splits[split].rows
        if not len(rows):
            return []
        some = rows.select(np.unique(np.linspace(0, len(rows) - 1, _ROWS_WEIGHED).astype(np.int64)))
        sizes = [
            sum(map(len, blocks)) for _, blocks in self.samples(split, some, 0, keys.plan(0, len(some)), checks=False)
        ]
        size = int(len(rows) * max(rows.row_bytes, sum(sizes) / len(sizes)))
        count = min(len(rows), math.ceil(size / (_FILL * tar_size)))
        shares = [even_share(len(rows), count, number) for number in range(count)]
        works = [
            TarWork(split, share.start, share.stop, f"{split}/{number:06d}.tar", keys.plan(share.start, share.stop))
            for number, share in enumerate(shares)
        ]
        return [Task(digest(work), size // count, work) for work in works]


def _index_files(export: Export) -> dict[str, bytes]:
    import yaml

    files: dict[str, object] = {}
    for split, tars in export.splits.items():
        names = [urls.base_name(tar.name) for tar in tars]
        shards = [
            {"url": name, "nsamples": tar.samples, "md5sum": tar.md5, "filesize": tar.size}
            for name, tar in zip(names, tars, strict=True)
        ]
        wids = {"__kind__": "wids-shard-index-v1", "wids_version": 1, "name": split, "shardlist": shards}
        files[f"{split}/shardindex.json"] = wids
        files[f"{split}/sizes.json"] = {name: tar.samples for name, tar in zip(names, tars, strict=True)}
    counts = {tar.name: tar.samples for tars in export.splits.values() for tar in tars}
    files[f"{_ENERGON}/.info.json"] = {"energon_version": None, "shard_counts": counts}
    parts: dict[str, list[str]] = {"train": [], "val": [], "test": []} | {
        _ENERGON_SPLITS.get(split, split): [tar.name for tar in tars] for split, tars in export.splits.items()
    }
    yamls = {
        f"{_ENERGON}/split.yaml": {"split_parts": parts, "exclude": []},
        f"{_ENERGON}/dataset.yaml": {"__module__": "megatron.energon", "__class__": "CrudeWebdataset"},
    }
    return {name: json.dumps(it, indent=1).encode() for name, it in files.items()} | {
        name: yaml.safe_dump(it, sort_keys=False).encode() for name, it in yamls.items()
    }


def _files_of(export: Export) -> list[str]:
    tars = [tar.name for listed in export.splits.values() for tar in listed]
    return [*tars, *(f"{name}.idx" for name in tars), *_index_files(export)]


def _make_room(output: Folder, job: str, writing: WriteSettings) -> None:
    """Only an export's own files are ever removed."""
    names = output.files()
    runs = {str(layout.run_of(name))[:8] for name in names if name.startswith(layout.RUNS)}
    earlier = None
    if RECORD in names:
        with suppress(ValueError):
            earlier = msgspec.json.decode(output.read(RECORD), type=Export)
    if (runs == {job[:8]} and earlier is None) or names.keys() <= {layout.MARKER} or (earlier and earlier.job == job):
        return
    if earlier is None or any(name.startswith(layout.COMMITS) for name in names):
        raise DatasetError(f"{output} holds other files than a finished export, or this one; name an empty folder")
    if writing.mode != "overwrite":
        raise DatasetError(f"{output} holds an export of other rows; give --overwrite to replace it")
    if not writing.dry_run:
        output.delete_all(check_inside(output, RECORD, name) for name in _files_of(earlier))
        output.delete_all([RECORD])


def _check_can_export(opened: OpenedDataset, folder: Folder, output: Folder) -> None:
    if urls.is_within(output.url, folder.url) or urls.is_within(folder.url, output.url):
        raise OptionError(f"the export {output} and the dataset {folder} must lie apart")
    for path, leaf in types.leaves(next(iter(opened.splits.values())).rows.features):
        if isinstance(leaf, Video) and leaf.has_segments:
            raise DatasetError(
                f"{path!r} holds stretches of longer videos, and a sample needs a file of its own. "
                "Cut them first, with dsio convert --media embed --video h264"
            )


def export(
    opened: OpenedDataset,
    folder: Folder,
    output: Folder,
    *,
    source: Storage,
    split: str | None,
    tar_size: int,
    writing: WriteSettings,
    engine: EngineChoice,
    progress: Progress,
) -> Report:
    """Of one split, or all. The index files come last, so no reader takes an unfinished export for a whole one."""
    started = time.monotonic()
    _check_can_export(opened, folder, output)
    if split is not None and split not in opened.splits:
        raise no_such_split(split, opened.splits)
    splits = {name: it for name, it in opened.splits.items() if split in (None, name)}
    job = digest([{name: it.fingerprint for name, it in splits.items()}, tar_size])
    _make_room(output, job, writing)
    stage = WriteTars(splits, source, checks_shards=bool(opened.snapshot) and not folder.is_local)
    tasks = [task for name, it in splits.items() for task in stage.tasks(name, SplitKeys(it.rows, progress), tar_size)]
    with open_run(WorkerEnv(output, source), job, engine, progress, mode="export") as runner:
        if not (writing.dry_run or stage.checks_shards):
            runner.complete(CheckShards(), CheckShards.tasks(list(splits.values())))
        checked = runner.executed
        results = [] if writing.dry_run else runner.complete(stage, tasks)
    features = schema.dumps(next(iter(splits.values())).rows.features)
    tars = {name: [it.tar for it in results if urls.parent(it.tar.name) == name] for name in splits}
    if not writing.dry_run:
        _finish(output, Export(job, features, tars))
    runner.warn(_about_fields([fields for result in results for fields in result.fields]))
    sizes = {task.work.name: task.weight for task in tasks} | {it.tar.name: it.tar.size for it in results}
    by_split = {name: [sizes[task.work.name] for task in tasks if task.work.split == name] for name in splits}
    rows, done = sum(len(it.rows) for it in splits.values()), runner.executed - checked
    return runner.report(
        Counts(read=rows, written=rows),
        len(tasks),
        done,
        format="webdataset",
        splits={
            name: {"rows": len(splits[name].rows), "shards": len(it), "bytes": sum(it)} for name, it in by_split.items()
        },
        units={"total": len(tasks), "converted": done, "reused": len(results) - done},
        seconds=round(time.monotonic() - started, 3),
        notes=[f"A sample has the fields {', '.join(results[0].fields[0])}."] if results else [],
    )


def _about_fields(sets: list[list[str]]) -> list[str]:
    other = next((fields for fields in sets if fields != sets[0]), None)
    if other is None:
        return []
    return [
        f"samples differ in their fields ({', '.join(sets[0])}; {', '.join(other)}), since values are null or media "
        "has several formats. Hugging Face wants them alike, and open_clip passes over those without txt or a picture"
    ]


def _finish(output: Folder, export: Export) -> None:
    for name, data in (_index_files(export) | {RECORD: msgspec.json.encode(export)}).items():
        output.write(name, data)
    own = list(output.files(layout.STATE))
    output.delete_all(own + [name for name in output.files() if layout.is_unfinished(name)])
    for name in (*{urls.parent(name) for name in own if name.startswith(layout.RUNS)}, layout.RUNS, layout.STATE):
        output.remove_if_empty(name)
