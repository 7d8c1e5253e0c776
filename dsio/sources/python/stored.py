"""Feeds a conversion from datasets that dsio or Hugging Face has stored."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dsio.batch import Batch
from dsio.errors import SourceError, StorageError
from dsio.options.read import ReadOptions
from dsio.sources.checks.hints import about_unused
from dsio.sources.episode_numbers import Renumbering, is_lerobot, renumberings_of_stored
from dsio.sources.interface import Plan, PlanRequest, ReadContext, Tick
from dsio.sources.python.data import DataFeed, DataSlice, DataUnit, SplitData
from dsio.sources.python.loaded import Loaded
from dsio.storage import Folder, Storage, urls
from dsio.storage.checksums import digest
from dsio.storage.file_index import FileIndex
from dsio.table import hf_files, layout
from dsio.table.opening import Split, open_dataset
from dsio.table.records import Input


def is_stored_dataset(url: str, storage: Storage) -> bool:
    """Return whether the folder has dsio's marker, or the files of Hugging Face's `save_to_disk`."""
    if urls.is_web(url) or urls.extension(url) in ("tar", "gz", "tgz", "zip") or any(mark in url for mark in "*{"):
        return False
    folder = Folder(url, storage)
    marks = {layout.MARKER: b"", hf_files.SPLITS: b'"splits"', hf_files.STATE: b'"_data_files"'}

    def has(name: str) -> bool:
        with suppress(StorageError):  # listing the source will report the same error
            return marks[name] in folder.read(name)
        return False

    return any(folder.map_requests(has, marks))


class _Renumbered(Loaded):
    """Reads a split of LeRobot frames whose episodes follow those of another dataset."""

    def __init__(self, split: Split, shuffled_as: str, change: Renumbering) -> None:
        super().__init__(split, shuffled_as=shuffled_as)
        self._change = change
        # If a dataset before this one grows, these rows need other numbers, and a rerun must read them again.
        self.stamp = digest([self.stamp, change.episodes, change.frames, sorted(change.tasks.items())])

    def batches(self, reading: ReadContext, piece: DataUnit) -> Iterator[Batch]:
        return map(self._change.apply, super().batches(reading, piece))


class _Joined(SplitData):
    """Reads one split of several datasets, one after another."""

    def __init__(self, splits: list[Split], renumberings: dict[str | None, Renumbering]) -> None:
        parts = [
            _Renumbered(split, str(number or ""), renumberings[split.stamp])
            if split.stamp in renumberings
            else Loaded(split, shuffled_as=str(number or ""))
            for number, split in enumerate(splits)
        ]
        self._parts = {part.stamp: part for part in parts}
        super().__init__(digest(list(self._parts)))
        self.unchecked = [split for split, part in zip(splits, parts, strict=True) if not part.checks_shards]

    def inputs(self) -> list[str]:
        return list(self._parts)

    def stored_rows(self, name: str) -> Split | None:
        return self._parts[name].stored_rows(name) if name in self._parts else None

    def pieces(self, request: PlanRequest) -> Iterable[DataSlice]:
        return [piece for part in self._parts.values() for piece in part.pieces(request)]

    def batches(self, reading: ReadContext, piece: DataUnit) -> Iterator[Batch]:
        return self._parts[piece.input].batches(reading, piece)


def _renumberings(datasets: list[list[Split]]) -> dict[str | None, Renumbering]:
    """Return the renumbering of each split that needs one, by its stamp, if several datasets came from LeRobot."""
    sets = [splits for splits in datasets if any(map(is_lerobot, splits))]
    if len(sets) < 2:
        return {}
    changes = renumberings_of_stored([[split.rows for split in splits] for splits in sets])
    pairs = zip(sets, changes, strict=True)
    return {split.stamp: change for splits, change in pairs if change != Renumbering() for split in splits}


class StoredFeed(DataFeed):
    """Feeds a run from stored datasets. Their URLs identify the job, so a rerun picks up their changes."""

    def __init__(self, places: list[str], options: ReadOptions, storage_options: dict[str, Any]) -> None:
        self._places, self._options = places, options
        by_split = defaultdict[str, list[Split]](list)
        self._trusted = [urls.join(root, "") for root in (*places, *(root for _, root in options.media_root))]
        datasets = [open_dataset(Folder.at(place, storage_options)) for place in places]
        self._renumberings = _renumberings([list(opened.splits.values()) for opened in datasets])
        for opened in datasets:
            for name, split in opened.splits.items():
                by_split[options.split or name].append(split)
        stored = [split for splits in by_split.values() for split in splits]
        joined = {name: _Joined(splits, self._renumberings) for name, splits in by_split.items()}
        super().__init__(dict(joined), True, stored[0].info if stored else {})
        self.unchecked = [split for data in joined.values() for split in data.unchecked]
        self.identity = self.names = [urls.identity(place) for place in places]
        self.operation, self.stored = "convert", stored

    def discover(self, output: str | None, tick: Tick) -> FileIndex[Input]:
        for place in self._places:
            if output and urls.is_within(output, place):
                raise SourceError(f"the output {urls.public(output)} lies inside the source; name a folder outside it")
        return super().discover(output, tick)

    def _renumbering_of(self, split: Split) -> Renumbering:
        return self._renumberings.get(split.stamp, Renumbering())

    def plan(self, request: PlanRequest) -> Plan:
        plan = super().plan(request)
        warnings = list(about_unused(self._options, ["media_root"], "a stored dataset"))
        return replace(plan, trusted=tuple(self._trusted), warnings=warnings)
