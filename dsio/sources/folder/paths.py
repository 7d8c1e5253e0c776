"""Finding the file that a metadata cell means."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property

from dsio.sources.batch import Fault
from dsio.sources.files import SourceFile
from dsio.storage import urls


def _folded(url: str) -> str:
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", url).casefold()).replace("//", "/")


class FileIndex:
    """Only listed files are ever found, so no cell can reach outside the source."""

    def __init__(self, files: Mapping[str, SourceFile]) -> None:
        self._files = files

    @cached_property
    def _by_folded_url(self) -> dict[str, list[SourceFile]]:
        index = defaultdict(list)
        for url, file in self._files.items():
            index[_folded(url)].append(file)
        return index

    def candidates(self, metadata: SourceFile, cell: str) -> list[SourceFile]:
        """The file spelt exactly so, or else all that differ only in case, Unicode form or a doubled slash."""
        if file := self._files.get(f"{urls.parent(metadata.url)}/{cell}"):
            return [file]
        name = name_in_source(metadata, cell)
        if name is None:
            return []
        url = metadata.url.removesuffix(metadata.name) + name
        return [self._files[url]] if url in self._files else self._by_folded_url.get(_folded(url), [])


def name_in_source(metadata: SourceFile, cell: str) -> str | None:
    """None for a path that leaves the source."""
    path, root = cell.strip().replace("\\", "/"), metadata.url.removesuffix(metadata.name)
    if path.startswith(root):
        name = path.removeprefix(root)
    elif re.match(r"/|[A-Za-z][A-Za-z0-9+.-]*:/", path):
        return None
    else:
        name = posixpath.join(posixpath.dirname(metadata.name), path)
    name = posixpath.normpath(name)
    return None if name.split("/")[0] in ("..", "") else name


def why_not_found(metadata: SourceFile, cell: str, candidates: list[SourceFile]) -> Fault:
    if len(candidates) > 1:
        return Fault("ambiguous path", f"{cell} could be {' or '.join(file.name for file in candidates)}")
    if (name := name_in_source(metadata, cell)) is None:
        return Fault(
            "path leaves the source", f"{cell} lies outside the source; paths are relative to the metadata file"
        )
    return Fault("missing file", f"the file {cell} does not exist{' (dot files are skipped)' * ('/.' in f'/{name}')}")
