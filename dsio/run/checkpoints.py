"""A run's own folder under .dsio/runs, and what it takes over from the unfinished runs of its job."""

import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import TypeVar

import msgspec

from dsio.run.stage import WriteResult
from dsio.sources import scratch
from dsio.storage import FileInfo, Folder
from dsio.table import layout
from dsio.table.files import whole_groups

R = TypeVar("R", bound=WriteResult)

_STARTED, _PARTIAL = ".started", ".partial"


class Checkpoints:
    """The folder holds a mark of how the run was started, each finished task's result, and any scratch files.

    With `only_alike`, an earlier run is resumed only if it has the same `mark`.
    """

    def __init__(self, folder: Folder, job: str, mark: str, only_alike: bool = False) -> None:
        self._folder, self._mark = folder, mark
        self.run = job[:8] + secrets.token_hex(3)
        self.is_started = False
        self._times_named: Counter[str] = Counter()
        self._marks: dict[str, str] = {}
        self._last_write: defaultdict[str, float] = defaultdict(float)
        self._found: defaultdict[str, list[str]] = defaultdict(list)  # earlier runs' files, by their tasks' keys
        self._asked: set[str] = set()
        files = {name: info for name, info in folder.files(layout.RUNS).items() if layout.run_of(name)}
        for name, info in files.items():
            run, base = str(layout.run_of(name)), name.rpartition("/")[2]
            self._last_write[run] = max(self._last_write[run], info.modified)
            if base.endswith(_STARTED):
                self._marks[run] = base.removesuffix(_STARTED)
        self._earlier = {run for run in self._last_write if run.startswith(job[:8])}
        resumed = {run for run in self._earlier if not only_alike or self._marks.get(run) == mark}
        for name in sorted(files, key=lambda name: files[name].modified, reverse=True):
            if layout.run_of(name) in resumed:
                self._found[name.rpartition("/")[2].partition(".")[0]].append(name)

    def start(self) -> None:
        """Before the run's first file, so that a later run knows whose that is."""
        if not self.is_started:
            self._folder.write(f"{layout.RUNS}/{self.run}/{self._mark}{_STARTED}", b"")
            self.is_started = True

    def new_name(self, key: str) -> str:
        """No checkpoint is written twice, so a task that is done again gets a new name."""
        self._times_named[key] += 1
        return f"{layout.RUNS}/{self.run}/{key}.{self._times_named[key]}.json"

    @staticmethod
    def partial_name(checkpoint: str) -> str:
        """Where an unfinished task notes how far it is."""
        return checkpoint.removesuffix(".json") + _PARTIAL

    def earlier_partial(self, key: str) -> str | None:
        """The newest such note of an earlier run."""
        return next((name for name in self._found.get(key, ()) if name.endswith(_PARTIAL)), None)

    def earlier_scratch(self, key: str) -> FileInfo | None:
        """A scratch file that an earlier run left."""
        name = next((name for name in self._found.get(key, ()) if name.endswith(scratch.SUFFIX)), None)
        return self._folder.storage.stat(self._folder / name) if name else None

    def earlier_results(self, keys: Collection[str], kind: type[R]) -> dict[str, R]:
        """For each of these tasks, the newest result of an earlier run, if its files are whole."""

        def read(key: str) -> R | None:
            for name in self._found[key]:
                with suppress(ValueError):
                    if name.endswith(".json") and (data := self._folder.read_if_present(name)):
                        return msgspec.json.decode(data, type=kind).shared()
            return None

        known = [key for key in keys if key in self._found]
        self._asked.update(known)
        results = zip(known, self._folder.overlapped(read, known), strict=True)
        found = {key: result for key, result in results if result and result.is_final()}
        are_whole = whole_groups(self._folder, [(it.fragments, it.other_files()) for it in found.values()])
        return {key: result for (key, result), is_whole in zip(found.items(), are_whole, strict=True) if is_whole}

    def earlier_runs(self, only_related: bool) -> list[str]:
        """Of this job. A related one has the same mark, or has worked on one of this run's tasks."""
        if not only_related:
            return sorted(self._earlier)
        sharing = {layout.run_of(name) for key in self._asked for name in self._found[key]}
        return sorted(run for run in self._earlier if run in sharing or self._marks.get(run) == self._mark)

    def other_runs(self, silent_for: float) -> set[str]:
        """Of other jobs, that had written nothing for these seconds."""
        silent = {run for run, moment in self._last_write.items() if time.time() - moment >= silent_for}
        return (silent if silent_for else set(self._last_write)) - self._earlier
