"""Defines the record in which a Hub repository lists the files that dsio wrote.

It is all that a later push needs to know of earlier ones, so that push can come from any machine.
"""

from typing import Self

import msgspec
from msgspec import Struct

from dsio.errors import DatasetError
from dsio.table import layout

CARD, RECORD = "README.md", layout.HUB_RECORD
DEFAULT_CONFIG = "default"


class DataFile(Struct, frozen=True, gc=False):
    """Describes one Parquet file."""

    size: int
    sha256: str
    rows: int
    arrow_bytes: int  # the size of its rows in memory, which the card states


class Lineage(Struct, frozen=True, omit_defaults=True):
    """Says which version of which dataset the rows came from. It is empty for rows that are not from one version."""

    dataset: str = ""  # a digest of the random id that a dataset and its copies share
    version: int = 0
    last_delete: int = 0  # the newest version, up to this one, that a delete made
    restore: int = 0  # the version with which a restore brought back rows that had been deleted


class ConfigRecord(Struct, frozen=True, omit_defaults=True):
    """Describes what dsio has written for one config."""

    files: dict[str, DataFile] = {}  # includes those that an unfinished push has added, or has yet to delete
    splits: dict[str, list[str]] = {}  # the files that the card lists, in the order of their rows
    features: str = ""  # a digest of the columns and their types
    card: dict[str, str] = {}  # a digest of each part of the dataset's own card, as it was last merged
    lineage: Lineage = Lineage()  # of the rows that were written last
    last_deletes: dict[str, int] = {}  # `Lineage.last_delete` for each split, since splits can be pushed one by one
    history_has_deleted_rows: bool = False

    def listed(self) -> list[str]:
        """Return the names of the files that the card lists."""
        return [name for names in self.splits.values() for name in names]

    def split_sizes(self) -> dict[str, dict[str, int]]:
        """Return the rows, files and bytes of each split, in the form of a report."""
        files = {split: [self.files[name] for name in names] for split, names in self.splits.items()}
        return {
            split: {"rows": sum(file.rows for file in own), "shards": len(own), "bytes": sum(file.size for file in own)}
            for split, own in files.items()
        }


class Record(Struct, frozen=True):
    """Is the content of the file `RECORD`."""

    configs: dict[str, ConfigRecord] = {}

    @classmethod
    def parse(cls, data: bytes | None, where: str) -> Self:
        """Decode the record of the repository `where`. None stands for a repository without one."""
        try:
            record = cls() if data is None else msgspec.json.decode(data, type=cls)
            for config in record.configs.values():
                config.split_sizes()
        except (ValueError, KeyError) as error:
            raise DatasetError(
                f"{RECORD} of {where} is damaged ({error}), so dsio cannot tell which files it wrote. "
                "Restore that file from the repository's history"
            ) from None
        return record

    def config(self, name: str) -> ConfigRecord:
        """Return the record of a config, which is empty if dsio has not written it."""
        return self.configs.get(name, ConfigRecord())
