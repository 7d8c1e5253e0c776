"""Finds the versions that rows come from, and refuses to publish rows that a delete has taken down.

Such rows remain in a dataset that was loaded before the delete, in an outdated copy of its folder, and in a tagged
version, from which a restore can bring them back. Only a user who names the version may publish them.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial

from dsio.errors import DatasetError
from dsio.ops.export.hub.record import Lineage
from dsio.storage.checksums import digest
from dsio.storage.storage import SMALL_REQUESTS_AT_ONCE
from dsio.table import versions
from dsio.table.maintenance import history
from dsio.table.opening import Split
from dsio.table.snapshot import Snapshot


def _restore_that_undid_a_delete(snapshot: Snapshot) -> int:
    """Return the version, up to this one, with which a restore brought back deleted rows, or 0 if there is none."""
    folder, number = snapshot.folder, snapshot.number
    found = folder.map_requests(partial(versions.read, folder), range(1, number + 1), SMALL_REQUESTS_AT_ONCE)
    commits = [each.version for each in found if each]
    deletes = [commit.number for commit in commits if commit.operation.name == "delete"]
    for commit in reversed(commits):
        if commit.number > number:  # A later restore has gone back to before this commit.
            continue
        if commit.operation.name == "overwrite" and commit.sole_job:  # Unlike a save in place, it kept no rows.
            break
        if commit.operation.name == "restore":
            number = commit.operation.options["version"]
            if any(number < delete < commit.number for delete in deletes):
                return commit.number
    return 0


@dataclass(frozen=True)
class SourceVersion:
    """Describes a version of a dsio dataset whose rows are to be published."""

    snapshot: Snapshot
    is_chosen: bool  # whether the user has named it, and has not just opened the newest

    def __str__(self) -> str:
        return f"version {self.snapshot.number} of {self.snapshot.folder}"

    @cached_property
    def lineage(self) -> Lineage:
        snapshot, marker = self.snapshot, versions.marker_id(self.snapshot.folder)
        restore = _restore_that_undid_a_delete(snapshot)
        return Lineage(digest(marker) if marker else "", snapshot.number, snapshot.version.last_delete, restore)

    @property
    def _how_to_choose(self) -> str:
        return f"give --version {self.snapshot.number}, or load the dataset with version={self.snapshot.number}"

    def _has_later_delete(self) -> bool:
        newest = versions.head(self.snapshot.folder).snapshot
        return newest is not None and newest.version.last_delete > self.snapshot.number

    def check_no_later_delete(self) -> None:
        """Raise if rows have been deleted since this version was opened as the newest."""
        if not self.is_chosen and self._has_later_delete():
            raise DatasetError(
                f"these rows are from {self}, and a later delete has removed some of that version's rows. "
                "To publish the others, load the dataset again, or run the command again"
            )

    def warnings(self) -> list[str]:
        """Return the warning for a chosen version that has deleted rows. Raise if no tag has kept that version."""
        if not (self.is_chosen and self._has_later_delete()):
            return []
        history.find(self.snapshot.folder, self.snapshot.number)  # An open dataset may still have the rows in memory.
        return [f"{self} has rows that a later delete removed"]

    def check_no_undone_delete(self, published: Lineage) -> None:
        """Raise if a restore has brought back deleted rows, unless what was last `published` had those already."""
        ours = self.lineage
        if self.is_chosen or not ours.restore or (ours.dataset, ours.restore) == (published.dataset, published.restore):
            return
        raise DatasetError(
            f"{self} may have rows that a delete removed, because the restore that made version {ours.restore} brought "
            f"them back. If all its rows may be published, {self._how_to_choose}"
        )

    def check_is_not_behind(self, published: Lineage, url: str) -> None:
        """Raise if the repository `url` has a later state of this dataset, such as one with a further delete."""
        ours = self.lineage
        if self.is_chosen or not ours.dataset or ours.dataset != published.dataset:
            return
        if ours.last_delete < published.last_delete:
            problem = f"a copy that lacks the delete that made version {published.last_delete}"
        elif ours.version < published.version:
            problem = f"version {ours.version}"
        else:
            return
        raise DatasetError(
            f"{url} has version {published.version} of this dataset, and these rows are from {problem}. "
            f"To push them nevertheless, {self._how_to_choose}"
        )


def source_versions(splits: Iterable[Split]) -> list[SourceVersion]:
    """Return the versions of the dsio datasets that these rows are from."""
    found: dict[tuple[str, int], SourceVersion] = {}
    for base in (base for split in splits for base in split.stored()):
        if base.folder and base.version:
            earlier = found.get(key := (base.folder.url, base.version))
            if snapshot := earlier.snapshot if earlier else versions.read(base.folder, base.version):
                found[key] = SourceVersion(snapshot, base.is_chosen_version and (not earlier or earlier.is_chosen))
    return list(found.values())
