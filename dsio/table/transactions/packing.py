"""Groups records into files of bounded size, so that a commit writes few files and a reader opens few."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from dsio.table.records import Fragment, IngestRecord, InputsRef, ManifestRef

Item = TypeVar("Item", Fragment, IngestRecord)
Ref = TypeVar("Ref", ManifestRef, InputsRef)


@dataclass(frozen=True)
class Packing(Generic[Item, Ref]):
    """Packs one kind of item into files, given how to measure, read and write the items."""

    limit: int
    size_of_item: Callable[[Item], int]
    size_of_ref: Callable[[Ref], int]
    read: Callable[[Ref], list[Item]]
    write: Callable[[list[Item]], Ref]

    def pack(self, entries: Iterable[Ref | Item]) -> list[Ref]:
        """Write the loose items to files, and return the references to all files in order.

        Like a carry in binary counting, a run of loose items absorbs the small files just before it. So n appends leave
        about log n files, and each item is written about log n times.
        """
        refs: list[Ref] = []
        for is_loose, run in itertools.groupby(entries, lambda entry: isinstance(entry, Fragment | IngestRecord)):
            items: list[Any] = list(run)
            if not is_loose:
                refs += items
                continue
            size = sum(map(self.size_of_item, items))
            while refs and (before := self.size_of_ref(refs[-1])) < 2 * size and before + size <= self.limit:
                items = self.read(refs.pop()) + items
                size += before
            refs += map(self.write, self._groups(items))
        return refs

    def _groups(self, items: list[Item]) -> Iterator[list[Item]]:
        group: list[Item] = []
        size = 0
        for item in items:
            if group and size + self.size_of_item(item) > self.limit:
                yield group
                group, size = [], 0
            group.append(item)
            size += self.size_of_item(item)
        yield group
