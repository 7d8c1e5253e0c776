"""Lists that may be far larger than memory, such as the files of a source: sorting, filtering and joining them."""

import heapq
import os
import tempfile
import weakref
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property, lru_cache, partial
from itertools import accumulate, chain, islice, pairwise, repeat
from operator import eq
from typing import Any, Generic, NamedTuple, TypeVar, overload

import msgspec
import pyarrow as pa

from dsio.errors import StorageError

T = TypeVar("T")
U = TypeVar("U")
Key = Callable[[T], Any]

MOST_HELD = 2**16  # items; a longer list goes to a temporary file, and is sorted in runs of this length
BLOCK = 2**10  # a merge holds one of each run
_LOOKED_UP_TOGETHER = 2**15


def pack(value: Any) -> bytes:
    """As JSON in a Zstandard frame, where a file's path and stamp come to about a tenth."""
    return bytes(pa.compress(msgspec.json.encode(value), "zstd", asbytes=True))


def unpack(data: bytes, kind: Any) -> Any:
    """The reverse of `pack`."""
    return msgspec.json.decode(pa.input_stream(pa.py_buffer(data), compression="zstd").read(), type=kind)


def batched(items: Iterable[T], count: int) -> Iterator[list[T]]:
    """Runs of this many items, and a last one of fewer."""
    remaining = iter(items)
    while batch := list(islice(remaining, count)):
        yield batch


def _itself(item: T) -> T:
    return item


class _Block(NamedTuple):
    length: int
    load: Callable[[], list[Any]]

    @staticmethod
    def held(items: list[Any]) -> "_Block":
        return _Block(len(items), partial(_itself, items))

    def cut(self, start: int, stop: int) -> "_Block":
        return self if (start, stop) == (0, self.length) else _Block(stop - start, lambda: self.load()[start:stop])

    def cached(self) -> "_Block":
        return _Block(self.length, cache(self.load))

    def map(self, change: Callable[[Any], Any]) -> "_Block":
        return _Block(self.length, lambda: list(map(change, self.load())))


def _written(items: Iterable[Any], kind: Any) -> Iterator[_Block]:
    """To a file that has no name, and so is gone with the last of its blocks, or with a killed process."""
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - closed by the finalizer

    @lru_cache(2)
    def read(start: int, size: int) -> Any:
        return unpack(os.pread(file.fileno(), size, start), list[kind])

    weakref.finalize(read, file.close)
    for block in batched(items, BLOCK):
        start, data = file.tell(), pack(block)
        try:
            while file.tell() < start + len(data):
                file.write(data[file.tell() - start :])
        except OSError as error:
            raise StorageError(
                f"cannot spill a list of files to {tempfile.gettempdir()}: {error}; set TMPDIR"
            ) from None
        yield _Block(len(block), partial(read, start, len(data)))


class SpillableList(Sequence[T]):
    """A list that never changes, and is best read in order. Its slices and `map`s copy nothing.

    `kind` is the type that items are read back as. Without one, they stay in memory, and so do the lists made of them.
    """

    def __init__(self, blocks: Iterable[_Block] = (), kind: Any = None) -> None:
        self._blocks, self._kind = list(blocks), kind
        self._starts = [0, *accumulate(block.length for block in self._blocks)]

    @staticmethod
    def of(items: Iterable[U], kind: Any = None) -> "SpillableList[U]":
        """Reads `items` once."""
        remaining = iter(items)
        first = list(islice(remaining, None if kind is None else MOST_HELD + 1))
        if kind is None or len(first) <= MOST_HELD:
            return SpillableList(map(_Block.held, batched(first, BLOCK)), kind)
        every, first = chain(iter(first), remaining), []  # so that they are freed once they are written
        return SpillableList(_written(every, kind), kind)

    @staticmethod
    def joined(parts: "Sequence[SpillableList[U]]") -> "SpillableList[U]":
        """One after another."""
        kinds = {part._kind for part in parts if part}
        return SpillableList(
            (block for part in parts for block in part._blocks), kinds.pop() if len(kinds) == 1 else None
        )

    def like(self, items: Iterable[U], kind: Any = None) -> "SpillableList[U]":
        """A list that may spill if this one may, and by default of its kind."""
        return SpillableList.of(items, self._kind and (kind or self._kind))

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(block.load() for block in self._blocks)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> "SpillableList[T]": ...
    def __getitem__(self, index: int | slice) -> "T | SpillableList[T]":
        wanted = range(len(self))[index]
        if isinstance(wanted, int):
            number = bisect_right(self._starts, wanted) - 1
            item: T = self._blocks[number].load()[wanted - self._starts[number]]
            return item
        if wanted.step != 1 or not wanted:
            return self.like(map(self.__getitem__, wanted))
        numbers = range(bisect_right(self._starts, wanted.start) - 1, bisect_left(self._starts, wanted.stop))
        placed = ((self._blocks[number], self._starts[number]) for number in numbers)
        blocks = (it.cut(max(0, wanted.start - start), min(it.length, wanted.stop - start)) for it, start in placed)
        return SpillableList(blocks, self._kind)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SpillableList | list) and len(self) == len(other) and all(map(eq, self, other))

    def __reduce__(self) -> tuple[Any, ...]:
        return SpillableList.of, (list(self),)

    @cached_property
    def as_set(self) -> frozenset[T]:
        """In memory. `among` and `without` do without that."""
        return frozenset(self)

    def map(self, change: Callable[[T], U], kind: Any = None) -> "SpillableList[U]":
        """`change` is called when an item is read: once, or in a long list each time."""
        blocks = (block.map(change) for block in self._blocks)
        return SpillableList(blocks if len(self) > MOST_HELD else map(_Block.cached, blocks), kind)

    def where(self, test: Callable[[T], Any]) -> "SpillableList[T]":
        """The items that pass."""
        return self.like(filter(test, self))

    def sorted(self, key: Key[T] = _itself) -> "SpillableList[T]":
        """Items with equal keys keep their order."""
        if self._kind is None or len(self) <= MOST_HELD:
            return self.like(sorted(self, key=key))
        if all(before <= after for before, after in pairwise(map(key, self))):
            return self
        runs = self.like(chain.from_iterable(sorted(run, key=key) for run in batched(self, MOST_HELD)))
        each = (runs[start : start + MOST_HELD] for start in range(0, len(runs), MOST_HELD))
        return self.like(heapq.merge(*each, key=key))

    def among(self, keys: "SpillableList[Any]", key: Key[T] = _itself) -> "SpillableList[T]":
        """The items whose key is one of these."""
        return self.like(self._by_membership(keys, key, True))

    def without(self, keys: "SpillableList[Any]", key: Key[T] = _itself) -> "SpillableList[T]":
        """The other items."""
        return self.like(self._by_membership(keys, key, False)) if keys else self

    def _by_membership(self, keys: "SpillableList[Any]", key: Key[T], is_member: bool) -> Iterator[T]:
        index = Index(keys if self else SpillableList())
        for batch in batched(self, _LOOKED_UP_TOGETHER):
            own = list(map(key, batch))
            near = set(index.near(own))
            yield from (item for item, its in zip(batch, own, strict=True) if (its in near) == is_member)


class Index(Generic[T]):
    """Finds the items of a list by key. Many keys are looked up at once, and that is quickest if they lie near."""

    def __init__(self, items: SpillableList[T], key: Key[T] = _itself) -> None:
        self._key, self._blocks = key, items.sorted(key)._blocks
        ends = [(key(loaded[0]), key(loaded[-1])) for loaded in (block.load() for block in self._blocks)]
        self._lowest, self._highest = [low for low, _ in ends], [high for _, high in ends]

    def near(self, keys: Iterable[Any]) -> Iterator[T]:
        """The items of each block that may hold one of these keys."""
        wanted = sorted(keys) if self._blocks else []
        if not wanted:
            return
        for number in range(bisect_left(self._highest, wanted[0]), bisect_right(self._lowest, wanted[-1])):
            if bisect_left(wanted, self._lowest[number]) < bisect_right(wanted, self._highest[number]):
                yield from self._blocks[number].load()

    def matches(self, others: Iterable[U], key: Key[U]) -> Iterator[tuple[U, Sequence[T]]]:
        """Each of the others, in their order, with the items that have its key."""
        if not self._blocks:
            yield from zip(others, repeat(()))
            return
        for batch in batched(others, _LOOKED_UP_TOGETHER):
            keys, found = list(map(key, batch)), defaultdict[Any, list[T]](list)
            wanted = set(keys)
            for item in self.near(keys):
                if (its := self._key(item)) in wanted:
                    found[its].append(item)
            yield from zip(batch, map(found.get, keys, repeat(())), strict=True)


def as_spilled(items: Sequence[T]) -> SpillableList[T]:
    """Any other list stays in memory."""
    return items if isinstance(items, SpillableList) else SpillableList.of(items)
