"""Manages a run's folder under .dsio/runs, and finds the results of the job's unfinished earlier runs."""

import re
import secrets
import time
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from itertools import groupby, starmap
from operator import itemgetter
from typing import TypeVar

from dsio.runtime.stage import WriteResult
from dsio.sources import scratch
from dsio.steps import journal
from dsio.storage import FileInfo, Folder, urls
from dsio.storage.file_index import FileIndex
from dsio.table import layout
from dsio.table.files import readable_record
from dsio.table.integrity import FileChecker

K = TypeVar("K")
R = TypeVar("R", bound=WriteResult)

_Place = tuple[str, str]  # what precedes and what follows a task's key in the name of one of its files

_STARTED, _PARTIAL = ".started", ".partial"


def intact_results(folder: Folder, results: Iterable[tuple[K, R]]) -> Iterator[tuple[K, R]]:
    """Yield the pairs of a key and a result in which the result's files are all intact."""
    groups = (((key, result), (result.fragments, result.other_files())) for key, result in results)
    return (pair for pair, is_intact in FileChecker(folder).check_groups(groups) if is_intact)


def _places_by_key(files: Iterable[tuple[str, float]]) -> dict[str, tuple[_Place, ...]]:
    """Group files, which are given by name and time, by their tasks' keys. The newest file of a task comes first.

    Most tasks have their files in the same places, and share one tuple.
    """

    def parse(name: str, modified: float) -> tuple[str, float, _Place]:
        folder, slash, base = name.rpartition("/")
        key, dot, ending = base.partition(".")
        return key, -modified, (folder + slash, dot + ending)

    in_order = FileIndex.on_disk(starmap(parse, files), tuple[str, float, _Place]).sorted()
    distinct: dict[tuple[_Place, ...], tuple[_Place, ...]] = {}
    by_key = {}
    for key, of_task in groupby(in_order, itemgetter(0)):
        places = tuple(map(itemgetter(2), of_task))
        by_key[key] = distinct.setdefault(places, places)
    return by_key


class Checkpoints:
    """Names this run's checkpoint files, and finds the results that interrupted runs of the same job left."""

    def __init__(self, folder: Folder, job: str, mode: str, resumes_other_modes: bool) -> None:
        self._folder, self._mode = folder, mode
        self.run = job[:8] + secrets.token_hex(3)
        self.is_started = False
        self._modes: dict[str, str] = {}
        self._last_write: defaultdict[str, float] = defaultdict(float)
        self._sharing_tasks: set[str] = set()  # the earlier runs that worked on one of this run's tasks
        files = FileIndex.on_disk(self._list_runs(job[:8]), tuple[str, str, float])
        self._earlier = {run for run in self._last_write if run.startswith(job[:8])}
        resumed = {run for run in self._earlier if resumes_other_modes or self._modes.get(run) == mode}
        self._found = _places_by_key((name, modified) for run, name, modified in files if run in resumed)

    def _list_runs(self, prefix: str) -> Iterator[tuple[str, str, float]]:
        """Note each run's mode and last write. Yield the run, name and time of each file of the runs with `prefix`."""
        for name, info in self._folder.walk(layout.RUNS):
            if run := layout.run_of(name):
                self._last_write[run] = max(self._last_write[run], info.modified)
                if name.endswith(_STARTED):
                    self._modes[run] = name.rpartition("/")[2].removesuffix(_STARTED)
                if run.startswith(prefix):
                    yield run, name, info.modified

    def _earlier_files(self, key: str, suffix: str = "") -> list[str]:
        """Return the names of the files that earlier runs left for a task, the newest first."""
        return [before + key + after for before, after in self._found.get(key, ()) if after.endswith(suffix)]

    def start(self) -> None:
        """Write the marker that records the run's mode, once. It comes first, so later runs can attribute its files."""
        if not self.is_started:
            self._folder.write(f"{layout.RUNS}/{self.run}/{self._mode}{_STARTED}", b"")
            self.is_started = True

    def name(self, key: str, stage_number: int) -> str:
        """Return the name of a task's checkpoint. A later stage that redoes the task does not overwrite it."""
        return f"{layout.RUNS}/{self.run}/{key}.{stage_number}.json"

    @staticmethod
    def partial_name(checkpoint: str) -> str:
        """Return the name of the file in which an unfinished task records its progress."""
        return checkpoint.removesuffix(".json") + _PARTIAL

    def earlier_partial(self, key: str) -> str | None:
        """Return the file name of an earlier run's newest mid-task checkpoint for this task, or None."""
        return next(iter(self._earlier_files(key, _PARTIAL)), None)

    def journal_folder(self, key: str) -> str:
        """Return the folder in which this run keeps the journal of a task."""
        return f"{layout.RUNS}/{self.run}/{key}"

    def earlier_journals(self, key: str) -> list[str]:
        """Return the folders in which earlier runs left journals of this task, the newest first."""
        return list(dict.fromkeys(map(urls.parent, self._earlier_files(key, journal.SUFFIX))))

    def earlier_scratch(self, key: str) -> FileInfo | None:
        """Look up the scratch file that an earlier run's planning left under this key. Return None if there is none."""
        name = next(iter(self._earlier_files(key, scratch.SUFFIX)), None)
        return self._folder.storage.stat(self._folder / name) if name else None

    def earlier_results(self, keys: Iterable[str], kind: type[R]) -> Iterator[tuple[str, R]]:
        """Yield each key with its newest checkpoint from earlier runs, unless that must be redone or lost a file."""

        def read(key: str) -> tuple[str, R | None]:
            self._sharing_tasks.update(str(layout.run_of(name)) for name in self._earlier_files(key))
            results = (readable_record(self._folder, name, kind) for name in self._earlier_files(key, ".json"))
            return key, next(filter(None, results), None)

        found = self._folder.map_requests(read, (key for key in keys if key in self._found))
        final = ((key, result) for key, result in found if result and result.is_final())
        for key, result in intact_results(self._folder, final):
            self._found.pop(key, None)  # The task will not run, so its other files are of no use.
            yield key, result

    def discard(self, prefixes: Container[str]) -> None:
        """Delete the checkpoints and journals of the tasks whose keys have these first words, in the job's runs."""
        names = (name for run in self.runs_to_end() for name, _ in self._folder.walk(f"{layout.RUNS}/{run}"))
        self._folder.delete_all([name for name in names if re.split("[-.]", urls.base_name(name))[0] in prefixes])

    def runs_to_end(self, only_related: bool = False) -> list[str]:
        """Return the runs to clean up after a commit: this one if it has started, and the job's earlier ones.

        With `only_related`, an earlier run counts only if it has the same mode, or worked on one of this run's tasks.
        """
        earlier = self._earlier
        if only_related:
            earlier = {run for run in earlier if run in self._sharing_tasks or self._modes.get(run) == self._mode}
        return ([self.run] if self.is_started else []) + sorted(earlier)

    def other_runs(self, silent_for: float) -> set[str]:
        """Return the runs of other jobs that have written nothing for `silent_for` seconds."""
        silent = {run for run, moment in self._last_write.items() if time.time() - moment >= silent_for}
        return (silent if silent_for else set(self._last_write)) - self._earlier
