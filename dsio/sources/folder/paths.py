"""Finding the file that a table's cell means."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property

from dsio.features.media.kinds import kind_of
from dsio.sources.batch import Fault
from dsio.sources.files import UNPACKED, SourceFile
from dsio.sources.folder.manifest import Manifest
from dsio.sources.listing.incomplete import fault_of_file
from dsio.sources.splits import split_of_path
from dsio.sources.table.formats import is_metadata
from dsio.storage import urls

_ABSOLUTE = re.compile(r"/|~/|[A-Za-z][A-Za-z0-9+.-]*:/")
_IN_A_TAR = re.compile(r".*\.(?:tar|tgz|tbz2?|txz|tzst|tar\.\w+)/", re.IGNORECASE)
_ROOT_ADVICE = "--media-root DIR says where paths start, and --media-root OLD=NEW replaces the start of one"


def _folded(url: str) -> str:
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", url).casefold()).replace("//", "/")


def _stem(url: str) -> str:
    return posixpath.splitext(url)[0]


def _below(folder: str, path: str) -> str:
    """With any `..` carried out."""
    scheme = folder[: folder.find("://") + 3] if not urls.is_local(folder) else ""
    return scheme + posixpath.normpath(urls.join(folder[len(scheme) :], path))


def source_root(file: SourceFile) -> str:
    """The URL of the folder that its name starts from."""
    return urls.without_query(file.url).removesuffix(UNPACKED).removesuffix(file.name).removesuffix("/")


class PathResolver:
    """Only listed files are ever found, so no cell can reach outside the source and the media roots.

    `media_roots` are `ReadOptions.media_root`. `top` is where paths start that lead nowhere from their table.
    """

    def __init__(self, files: Mapping[str, SourceFile], media_roots: Iterable[tuple[str, str]], top: str) -> None:
        self._files, self._top = files, top
        self._folders = [folder for old, folder in media_roots if not old]
        self._replaced = [(old.replace("\\", "/").rstrip("/") + "/", new) for old, new in media_roots if old]
        self.searched_for: tuple[str, SourceFile] | None = None  # the first cell that led nowhere, and what was found

    def _by(self, key: Callable[[str], str]) -> dict[str, list[SourceFile]]:
        index = defaultdict(list)
        for url, file in self._files.items():
            if file.archive is None or not url.endswith(UNPACKED):
                index[key(url)].append(file)
        return index

    @cached_property
    def _by_folded_url(self) -> dict[str, list[SourceFile]]:
        return self._by(_folded)

    @cached_property
    def _by_stem(self) -> dict[str, list[SourceFile]]:
        return self._by(_stem)

    @cached_property
    def _by_member(self) -> dict[str, list[SourceFile]]:
        """For tars that are kept apart: by the name in the tar, with and without its extension."""
        index = defaultdict(list)
        for url, file in self._files.items():
            if file.archive and (tar := _IN_A_TAR.match(url)):
                for name in {url[tar.end() :], _stem(url[tar.end() :])}:
                    index[name].append(file)
        return index

    @cached_property
    def _by_base_name(self) -> dict[str, list[SourceFile]]:
        """The media, with and without its extension."""
        index = defaultdict(list)
        for file in (file for file in self._files.values() if kind_of(file.name)):
            for name in {urls.base_name(file.name), _stem(urls.base_name(file.name))}:
                index[name].append(file)
        return index

    def _anywhere(self, manifest: Manifest, path: str) -> list[SourceFile]:
        """The files whose paths end so, for a table that the user named, which may lie anywhere."""
        if manifest.root or manifest.file_columns or is_metadata(manifest.file) or _ABSOLUTE.match(path):
            return []
        alike = self._by_base_name.get(urls.base_name(path), [])
        end = "/" + path.removeprefix("./")
        found = [it for it in alike if it.url.endswith(end) or _stem(it.url).endswith(end)]
        if len(found) > 1:
            found = [it for it in found if split_of_path(urls.parent(it.name)) == manifest.split] or found
        if len(found) == 1:
            self.searched_for = self.searched_for or (path, found[0])
        return found

    def _roots(self, manifest: Manifest) -> list[str]:
        """Of several media roots, those named for a split are only for that split's tables."""
        splits = {folder: split_of_path(urls.base_name(folder)) for folder in self._folders}
        if manifest.split not in splits.values():
            return self._folders
        return [folder for folder, split in splits.items() if split in (manifest.split, None)]

    def _urls(self, manifest: Manifest, path: str) -> Iterator[str]:
        """That the path may mean, the likeliest first."""
        for old, new in self._replaced:
            if path.startswith(old):
                yield _below(new, path[len(old) :])
        if _ABSOLUTE.match(path):
            yield _below("", path.lstrip("/")) if path.startswith("/") else path.removeprefix("file://")
        else:
            folders = (*self._roots(manifest), manifest.root or urls.parent(manifest.file.url), self._top)
            yield from (_below(folder, path) for folder in folders)

    def candidates(self, manifest: Manifest, cell: str) -> list[SourceFile]:
        """The file spelt exactly so. Or else all that differ only in case or Unicode form, or have the cell as stem."""
        is_plain = not (self._folders or self._replaced)
        if is_plain and (file := self._files.get(f"{manifest.root or urls.parent(manifest.file.url)}/{cell}")):
            return [file]
        path = cell.strip().replace("\\", "/")
        if len(self._folders) > 1:
            in_roots = dict.fromkeys(self._files.get(_below(root, path)) for root in self._roots(manifest))
            if len(found := list(filter(None, in_roots))) > 1:
                return found
        for url in self._urls(manifest, path):
            if url in self._files:
                return [self._files[url]]
            if found := self._by_folded_url.get(_folded(url)) or _media_first(self._by_stem.get(url, [])):
                return found
        return _media_first(self._by_member.get(path.removeprefix("./"), [])) or self._anywhere(manifest, path)

    def why_not_found(self, manifest: Manifest, cell: str, candidates: list[SourceFile]) -> Fault:
        if len(candidates) > 1:
            return Fault("ambiguous path", f"{cell} could be {' or '.join(_names_apart(candidates[:5]))}")
        if candidates and (fault := fault_of_file(candidates[0])):
            return fault
        path = cell.strip().replace("\\", "/")
        if urls.is_web(path):
            advice = "dsio fetches no URL that a table names; download them first, with img2dataset"
            return Fault("path leaves the source", f"{urls.public(path)} lies outside the source: {advice}")
        roots = (self._top, source_root(manifest.file), *self._folders, *(new for _, new in self._replaced))
        if not any(url.startswith(f"{root}/") for url in self._urls(manifest, path) for root in roots):
            return Fault("path leaves the source", f"{cell} lies outside the source. {_ROOT_ADVICE}")
        advice = " (dot files are skipped)" if re.search(r"(^|/)\.[^./]", path) else f". {_ROOT_ADVICE}"
        return Fault("missing file", f"the file {cell} does not exist{advice}")


def _names_apart(files: list[SourceFile]) -> list[str]:
    """Each media root's files are named from that root."""
    names = [file.name for file in files]
    return names if len(set(names)) == len(names) else [urls.public(file.url) for file in files]


def _media_first(files: list[SourceFile]) -> list[SourceFile]:
    """A picture and its caption share a stem, and then the picture is meant."""
    return [file for file in files if kind_of(file.name)] or files


def name_in_source(manifest: Manifest, cell: str) -> str:
    """Of a file that was not found."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(manifest.file.name), cell.strip().replace("\\", "/")))
