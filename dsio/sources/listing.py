"""From what the user typed (folders, files, globs, brace ranges) to a list of files."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import takewhile
from operator import attrgetter

from dsio.errors import SourceError
from dsio.sources.files import SourceFile
from dsio.sources.splits import split_of_folder
from dsio.storage import FileInfo, Storage, urls
from dsio.storage.parallel import in_threads

_MOST_NAMES = 10**7


@dataclass
class Listing:
    files: list[SourceFile]
    folders: list[str]  # that were taken whole


@dataclass
class _Found:
    root: str
    files: list[FileInfo]
    folders: list[str]


def matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether the pattern matches this path, or a folder above it."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return any(matches(parts[skip:], pattern[1:]) for skip in range(len(parts) + 1))
    return fnmatchcase(parts[0], pattern[0]) and matches(parts[1:], pattern[1:])


class _Lister:
    def __init__(self, storage: Storage, tick: Callable[[int], None]) -> None:
        self._storage, self._tick = storage, tick

    def _walk(self, folder: str, depth: int | None = None) -> Iterator[FileInfo]:
        for count, info in enumerate(self._storage.walk(folder, depth=depth), 1):
            if count % 1000 == 0:
                self._tick(1000)
            yield info

    def _literal(self, url: str) -> _Found | None:
        info = self._storage.stat(url)
        # On a store, an empty object may stand for the folder of its name.
        files = [] if urls.is_web(url) or (info and info.size) else list(self._walk(url))
        if files or os.path.isdir(url):
            return _Found(url, files, [url])
        return _Found(urls.parent(url), [info], []) if info else None

    def _glob(self, url: str) -> _Found | None:
        parts = url.split("/")
        first = next((index for index, part in enumerate(parts) if glob.has_magic(part)), None)
        if first is None or urls.is_web(url):
            return None
        while first + 1 < len(parts) and os.path.isdir("/".join(parts[: first + 1])):
            first += 1
        root, pattern = "/".join(parts[:first]), parts[first:]
        names_files = "." in pattern[-1] and "**" not in pattern and not pattern[-1].endswith("*")
        below = self._walk(root or "/", len(pattern) if names_files else None)
        files = [info for info in below if matches(info.url[len(root) + 1 :].split("/"), pattern)]
        matched = {"/".join(info.url.split("/")[: len(parts)]) for info in files} - {info.url for info in files}
        return _Found(root, files, [] if "**" in pattern else sorted(matched)) if files else None

    def _expanded(self, url: str) -> _Found:
        found = self._literal(url) or self._glob(url)
        if found is None:
            what = "matches no file" if glob.has_magic(url) and not urls.is_web(url) else "does not exist, or is empty"
            raise SourceError(f"the source {urls.public(url)} {what}")
        return found

    def find(self, url: str) -> list[_Found]:
        """A path that exists is taken literally before it is taken as a pattern."""
        if not re.search(r"\{.*(\.\.|,).*\}", url):
            return [self._expanded(url)]
        if found := self._literal(url):
            return [found]
        import braceexpand

        names = []
        try:
            for name in braceexpand.braceexpand(url, escape=False):
                names.append(name)
                if len(names) > _MOST_NAMES:
                    raise ValueError(f"it stands for more than {_MOST_NAMES:,} names")
        except ValueError as error:
            raise SourceError(f"cannot expand the braces in {urls.public(url)}: {error}") from None
        return list(in_threads(self._expanded, names, 16))


def _common_folder(folders: Iterable[str]) -> str:
    levels = zip(*(folder.split("/") for folder in set(folders)), strict=False)
    return "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _holds_splits(found: _Found) -> bool:
    tops = {info.url[len(found.root) + 1 :].rpartition("/")[0].partition("/")[0] for info in found.files} - {""}
    return bool(tops) and all(map(split_of_folder, tops))


def list_sources(sources: Sequence[str], storage: Storage, tick: Callable[[int], None]) -> Listing:
    """Sources keep their order, and each one's files are sorted by path.

    Several sources are named as if their common folder had been given, so that `data/train data/test` are splits
    and `pets/cat pets/dog` classes. One that has split folders of its own keeps them.
    """
    lister = _Lister(storage, tick)
    by_source = [lister.find(source) for source in sources]
    common = _common_folder(found.root for finds in by_source for found in finds)
    files: dict[str, SourceFile] = {}
    for finds in by_source:
        named = []
        for found in finds:
            root = found.root if found.root == common or not common.strip("/") or _holds_splits(found) else common
            skip = len(urls.join(root, ""))
            named += [SourceFile(it.url, it.size, it.stamp, urls.without_query(it.url)[skip:]) for it in found.files]
        for file in sorted(named, key=attrgetter("url")):
            files.setdefault(file.url, file)
    return Listing(list(files.values()), [folder for finds in by_source for found in finds for folder in found.folders])
