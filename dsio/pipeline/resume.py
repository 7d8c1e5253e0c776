"""Finding the work that an earlier run finished, and that is still whole."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import msgspec

from dsio.errors import MissingFileError
from dsio.pipeline.task import Outcome
from dsio.storage import Folder
from dsio.storage.parallel import in_threads
from dsio.store import layout
from dsio.store.files import fault
from dsio.store.records import Commit, Receipt, StoredFile, checksum


class FinishedWork:
    """The output folder as it was when this attempt began."""

    def __init__(self, folder: Folder, base: Commit | None) -> None:
        self._folder = folder
        self._files = folder.files()
        self._generations: defaultdict[str, list[int]] = defaultdict(list)
        self._doomed = {*base.superseded, *base.kept_old} if base else set()
        for name in self._files.keys() | self._doomed:
            if parts := layout.split_receipt_name(name):
                self._generations[parts[0]].append(parts[1])

    def next_name(self, stem: str) -> str:
        """No file is written twice, so a unit whose receipt or shards are damaged gets a receipt with a new name."""
        return layout.receipt_name(stem, max(self._generations.get(stem, ()), default=-1) + 1)

    def is_whole(self, file: StoredFile) -> bool:
        """Nothing waited for a local disk to sync, so there the content is checked too."""
        is_doomed = file.name in self._doomed and not layout.is_media(file.name)
        return not is_doomed and not fault(self._folder, file, self._files.get(file.name), hashed=self._folder.is_local)

    def _outcome(self, unit_id: str, name: str, expected: str | None) -> Outcome | None:
        if name in self._doomed or name not in self._files:
            return None
        try:
            data = self._folder.read(name)
            receipt = msgspec.json.decode(data, type=Receipt)
        except (MissingFileError, ValueError):
            return None
        file = StoredFile(name, len(data), checksum(data))
        if expected in (None, file.checksum) and all(map(self.is_whole, (*receipt.shards, *receipt.media))):
            return Outcome.of(unit_id, file, receipt).compact()
        return None

    def find(self, unit_id: str, stem: str | None, known: StoredFile | None) -> Outcome | None:
        """By a receipt that is known to be this unit's, else by the newest with this stem."""
        if known and (outcome := self._outcome(unit_id, known.name, known.checksum)):
            return outcome
        if stem in self._generations:
            newest = layout.receipt_name(str(stem), max(self._generations[str(stem)]))
            if not known or newest != known.name:
                return self._outcome(unit_id, newest, None)
        return None

    def find_all(self, wanted: Iterable[tuple[str, str | None, StoredFile | None]]) -> Iterator[Outcome | None]:
        return in_threads(lambda item: self.find(*item), wanted) if self._generations else (None for _ in wanted)
