"""Commits uploaded files so that the card lists either all the old ones or all the new ones.

One commit switches the card. If the change is too large for it, earlier commits add files that the card does not list
yet, and later ones delete those that it lists no more. Every commit also updates dsio's record, so any of them is a
point from which the next push can go on.

A reader that globs a folder, and ignores the card, would see a mix between those commits. So each folder that changes
has a marker meanwhile: a file that matches `*.parquet` but is no Parquet, and makes such a reader fail.
"""

import hashlib
import io
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec import structs

from dsio.errors import DatasetError
from dsio.ops.export.hub.card import CONFIGS, Card
from dsio.ops.export.hub.description import Description
from dsio.ops.export.hub.lineage import SourceVersion
from dsio.ops.export.hub.record import CARD, RECORD, ConfigRecord, DataFile, Record
from dsio.ops.push.client import HubClient, RemoteFile
from dsio.ops.push.repository import Repository
from dsio.storage import urls
from dsio.storage.backends.hub.rate_limits import patiently

FILES_PER_COMMIT = 98  # The Hub advises at most 100, and the card and the record count too.

_MARKER = "0-a-push-is-unfinished.parquet"  # It sorts before the data, so a reader fails before it has any rows.
_MARKER_TEXT = b"A dsio push is changing this folder. Read the files that README.md lists, or wait until it ends.\n"
_MARKER_FILE = DataFile(len(_MARKER_TEXT), hashlib.sha256(_MARKER_TEXT).hexdigest(), rows=0, arrow_bytes=0)


def is_marker(name: str) -> bool:
    """Return whether a file only marks its folder as being changed by a push."""
    return urls.base_name(name) == _MARKER


class Uploaded(NamedTuple):
    """Describes a file whose content the Hub has, but which no commit has added yet."""

    name: str
    file: DataFile
    addition: Any  # the library's `CommitOperationAdd`


@dataclass(frozen=True)
class _Change:
    """Describes one commit: the card and the record as it leaves them, and the data files that it adds and deletes."""

    card: Card
    record: Record
    added: list[Uploaded] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)


class Publisher:
    """Makes the commits of one push, one after the other.

    Args:
        client: Reaches the repository.
        repository: Its state when the push was planned.
        config: The config to write.
        splits: The files that each of its splits should have in the end.
        sources: The versions that the rows are from.
    """

    def __init__(
        self,
        client: HubClient,
        repository: Repository,
        config: str,
        splits: dict[str, list[str]],
        sources: list[SourceVersion],
    ) -> None:
        self._sources = sources
        self._client, self.repository, self._config, self._splits = client, repository, config, splits
        self._wanted = {name for names in splits.values() for name in names}
        self._splits_before = repository.record.config(config).splits
        self._unanswered: _Change | None = None  # the last commit, if it is not known to have been made
        self.commits = 0
        self.warnings: list[str] = []

    def refresh(self) -> None:
        """Read the repository again. Raise if the push cannot go on beside what others have committed."""
        if (found := Repository.read(self._client)) is None:
            raise DatasetError(f"{self._client.url} has been deleted, or the token may not read it")
        if found.record.config(self._config).splits not in (self._splits_before, self._splits):
            raise self._overtaken()
        found.check_may_write(self._config, self._wanted)
        self.repository = found

    def _overtaken(self) -> DatasetError:
        return DatasetError(
            f"someone else changed the config {self._config!r} of {self._client.url} during this push, so it has "
            "stopped. To replace their data, push again"
        )

    def _commit(self, message: str, plan: Callable[[], _Change]) -> None:
        """Commit the change that `plan` derives from the repository, unless the repository has it already.

        A commit that fails may have lost to another's, or may have landed although its answer was lost. In both cases
        the repository is read again, and the change is derived again.
        """

        def attempt() -> None:
            if unanswered := self._unanswered:
                parent = self.repository.head
                self.refresh()
                self.commits += self.repository.head != parent and self.repository.record == unanswered.record
                self._unanswered = None
            before, change = self.repository, plan()
            written = {CARD: change.card.encoded()} if change.card != before.card else {}
            written |= {RECORD: msgspec.json.encode(change.record)} if change.record != before.record else {}
            if not (written or change.added or change.deleted):
                return
            for source in self._sources if change.added or CARD in written else ():
                source.check_no_later_delete()  # A push can take hours.
            self._unanswered = change
            additions = [upload.addition for upload in change.added]
            head = self._client.commit(before.head, message, additions, written, change.deleted)
            files = {name: before.files[name] for name in before.files.keys() - change.deleted}
            files |= {name: RemoteFile(file.size, file.sha256) for name, file, _ in change.added}
            self.repository = replace(before, head=head, files=files, card=change.card, record=change.record)
            self._unanswered, self.commits = None, self.commits + 1

        patiently(attempt)

    def _with_files(self, uploads: list[Uploaded], deletions: int) -> tuple[ConfigRecord, list[Uploaded], list[str]]:
        """Choose the uploads that the repository lacks, and some unwanted files. Return the record after that too."""
        record, own = self.repository.record.config(self._config), self.repository.own_files(self._config)
        added = [upload for upload in uploads if upload.name not in own]
        deleted = sorted(own.keys() - self._wanted, key=lambda name: (is_marker(name), name))[:deletions]
        listed = {name: record.files[name] for name in record.listed()}
        files = listed | {name: own[name] for name in own.keys() - deleted} | {name: file for name, file, _ in added}
        return structs.replace(record, files=dict(sorted(files.items()))), added, deleted

    def _record_with(self, record: ConfigRecord) -> Record:
        return Record(self.repository.record.configs | {self._config: record})

    def _adding(self, uploads: list[Uploaded]) -> _Change:
        record, added, _ = self._with_files(uploads, deletions=0)
        card = self.repository.card
        configs = card.entries(CONFIGS)
        if self._config in configs or not configs:  # Without a list of files, readers would take all that they find.
            card = card.with_files(self._config, record.splits)
        return _Change(card, self._record_with(record), added)

    def _mark_changing_folders(self) -> None:
        """Add a marker to each folder that has files to add or to delete, and no marker yet."""
        own = self.repository.own_files(self._config).keys()
        names = sorted({urls.join(urls.parent(name), _MARKER) for name in own ^ self._wanted} - own)
        for start in range(0, len(names), FILES_PER_COMMIT):
            markers = [
                Uploaded(name, _MARKER_FILE, patiently(partial(self._client.upload, name, io.BytesIO(_MARKER_TEXT))))
                for name in names[start : start + FILES_PER_COMMIT]
            ]
            self._commit("Begin a push of several commits with dsio", partial(self._adding, markers))

    def add(self, uploads: list[Uploaded]) -> None:
        """Add up to `FILES_PER_COMMIT` files to the repository, where readers do not see them yet."""
        self._mark_changing_folders()
        self._commit("Add files for the next version with dsio", partial(self._adding, uploads))

    def _switching(self, uploads: list[Uploaded], description: Description, history_has_deleted_rows: bool) -> _Change:
        record, added, deleted = self._with_files(uploads, FILES_PER_COMMIT - len(uploads))
        own = self.repository.own_files(self._config).keys() - deleted | {upload.name for upload in added}
        if self._wanted - own:
            raise self._overtaken()
        files = {name: file for name, file in record.files.items() if name in own}
        record = structs.replace(
            record, files=files, splits=self._splits, history_has_deleted_rows=history_has_deleted_rows
        )
        card, record, warnings = description.published(self.repository.card, self._config, record)
        self.warnings += warnings
        return _Change(card, self._record_with(record), added, deleted)

    def _deleting(self) -> _Change:
        record, _, deleted = self._with_files([], FILES_PER_COMMIT)
        return _Change(self.repository.card, self._record_with(record), deleted=deleted)

    def publish(self, uploads: list[Uploaded], description: Description, history_has_deleted_rows: bool) -> None:
        """Add the remaining files, switch the card to the new files, and delete the old ones."""
        while len(uploads) > FILES_PER_COMMIT:
            self.add(uploads[:FILES_PER_COMMIT])
            uploads = uploads[FILES_PER_COMMIT:]
        if len(self.repository.own_files(self._config).keys() ^ self._wanted) > FILES_PER_COMMIT:
            self._mark_changing_folders()
        switching = partial(self._switching, uploads, description, history_has_deleted_rows)
        self._commit(f"Publish the config {self._config} with dsio", switching)
        while self.repository.own_files(self._config).keys() - self._wanted:
            self._commit("Delete the files of the previous version with dsio", self._deleting)

    def _forgetting_history(self) -> _Change:
        configs = self.repository.record.configs.items()
        record = Record({name: structs.replace(own, history_has_deleted_rows=False) for name, own in configs})
        return _Change(self.repository.card, record)

    def squash(self) -> None:
        """Replace the history of the main branch with one commit."""
        patiently(self._client.squash)
        patiently(self.refresh)
        # The record forgets the deleted rows only once they are gone. That takes a commit, which is squashed too.
        if any(own.history_has_deleted_rows for own in self.repository.record.configs.values()):
            self._commit("Record that the history is squashed with dsio", self._forgetting_history)
            self.squash()
