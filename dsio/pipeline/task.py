"""What the driver sends to a worker, and what it gets back."""

import sys

from msgspec import Struct

from dsio.sources.plan import Unit
from dsio.store.records import Entry, Receipt, Rejection, StoredFile


class Task(Struct, frozen=True, gc=False):
    number: int  # of the unit in the dataset; it only sorts file names
    unit_id: str
    work: Unit | Entry  # a unit to read from the source, or a finished one to write again from its shards
    receipt_name: str
    features: str  # that the output starts from
    own_features: str | None  # where this is a second pass: what the first found
    allowed: int | None = None  # bad samples

    @property
    def weight(self) -> int:
        return max(
            1, self.work.weight if isinstance(self.work, Unit) else sum(shard.size for shard in self.work.shards)
        )


class Outcome(Struct, frozen=True, gc=False):
    """A receipt without the parts that grow with the rows."""

    entry: Entry
    features: str
    stored_features: tuple[str, ...]
    warnings: dict[str, str]
    unseen: dict[str, str]
    rejection: Rejection | None
    grouped: bool

    @classmethod
    def of(cls, unit_id: str, file: StoredFile, receipt: Receipt) -> "Outcome":
        return cls(
            Entry(unit_id, file, receipt.split, receipt.shards, receipt.counts),
            receipt.features,
            tuple(dict.fromkeys(detail.features for detail in receipt.details)),
            receipt.warnings,
            receipt.unseen,
            next(iter(receipt.rejections), None),
            receipt.grouped,
        )

    @classmethod
    def committed(cls, entry: Entry, features: str) -> "Outcome":
        return cls(entry, features, (features,) if entry.shards else (), {}, {}, None, False)

    def compact(self) -> "Outcome":
        """Sharing its schemas' text with the other outcomes."""
        stored = tuple(map(sys.intern, self.stored_features))
        return Outcome(
            self.entry, sys.intern(self.features), stored, self.warnings, self.unseen, self.rejection, self.grouped
        )
