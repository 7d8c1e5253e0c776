"""Choosing the source that reads the listed files: the one that `--kind` names, or the one whose marks they have."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from dsio.errors import OptionError, SourceError
from dsio.features.media.kinds import KINDS, kind_of
from dsio.sources.annotations import check_no_annotations
from dsio.sources.archives import ArchiveContents, open_archives
from dsio.sources.columns import ColumnBuilder
from dsio.sources.files import ArchiveMember, SourceFile, SourceFiles, folder_of, suffix
from dsio.sources.folder import FolderSource
from dsio.sources.given import are_given_tables_listed
from dsio.sources.hints import column_of_files
from dsio.sources.interface import PlanRequest, ReadContext, ReadNotes, Source, SourceOptions
from dsio.sources.layouts import LAYOUTS, NAME_IN_A_TAR
from dsio.sources.layouts.nemo import is_tarred
from dsio.sources.listing import Listing
from dsio.sources.side_files import MOST_ILLUSTRATIONS, is_illustration
from dsio.sources.splits import split_of_folder
from dsio.sources.table.file_columns import FileColumns
from dsio.sources.table.formats import first_row, is_metadata, table_format
from dsio.sources.table.hub import find_repository, read_card
from dsio.sources.table.source import TableSource
from dsio.sources.tar import TarSource, is_tar
from dsio.sources.tar.glance import TarSample
from dsio.storage import Storage, urls
from dsio.storage.file_index import FileIndex

BUILT_IN = ["auto", "tar", "folder", "table", "dataset", *LAYOUTS]
_MOST_PREVIEWS = 10  # beside tars
_MOST_TARS_SEARCHED = 16
_PACKED_BYTES_SEARCHED = 2**28


def plug_in(kind: Any) -> Source:
    """The source that an installed package has registered under this name."""
    from importlib.metadata import entry_points

    known = {entry.name: entry for entry in entry_points(group="dsio.sources")}
    if not isinstance(kind, str) or kind not in known:
        raise OptionError(f"--kind takes one of {', '.join([*BUILT_IN, *sorted(known)])}; not {kind!r}")
    try:
        found = known[kind].load()
    except (ImportError, AttributeError, SyntaxError) as error:
        raise OptionError(f"cannot load {known[kind].value} for --kind {kind}: {error}") from None
    if not (isinstance(found, type) and issubclass(found, Source)):
        raise OptionError(f"{known[kind].value}, which --kind {kind} names, is no subclass of dsio.Source")
    return found()


def tables_of_media(listing: Listing, options: SourceOptions, storage: Storage) -> list[SourceFile]:
    """The source's files, if they are all tables that were given without their folder, and name media."""
    files = listing.files
    if listing.folders or options.kind in ("tar", "dataset") or options.kind not in BUILT_IN or options.metadata:
        return []
    if not all(table_format(file.name) or options.file_column for file in files) or any(map(_is_no_table, files)):
        return []
    if options.file_column or options.kind not in ("auto", "table"):
        return list(files)
    if options.kind == "table" or urls.is_web(files[0].url):
        return []
    reading = ReadContext(options, SourceFiles(storage.options, {}, storage), ColumnBuilder(), ReadNotes())
    row, by_name = first_row(reading, files[0]), FileColumns(reading.columns, {})
    cells = [value for name, value in row.items() if by_name.names_files(name) or name == "audio_filepath"]
    if cells and (is_metadata(files[0]) or options.media_root or "audio_filepath" in row):
        return list(files)
    paths = [cell[0] if isinstance(cell, list) and cell else cell for cell in cells]
    beside = [urls.join(urls.parent(files[0].url), path) for path in paths if isinstance(path, str) and kind_of(path)]
    return list(files) if any(map(storage.stat, beside)) else []


def _is_no_table(file: SourceFile) -> bool:
    return is_tar(file) or suffix(file) in (*KINDS, "zip")


@dataclass
class SourceChoice:
    """A source, and the files that it is given."""

    kind: str
    source: Source
    contents: ArchiveContents


def _media_count(request: PlanRequest) -> int:
    return len(request.files) - len(request.without_media)


def _without_top_folder(contents: ArchiveContents) -> ArchiveContents:
    """An archive usually holds one folder, and the splits lie in that."""
    members = [file for file in contents.files if isinstance(file, ArchiveMember)]
    if not members:
        return contents
    while len(tops := {file.name.partition("/")[0] for file in members}) == 1:
        skip = len(top := tops.pop()) + 1
        if split_of_folder(top) or not all(file.name.count("/") for file in members):
            break
        if not any(file.name.count("/") > 1 for file in members if suffix(file) in KINDS):
            break  # it is the class
        members = [msgspec.structs.replace(file, name=file.name[skip:]) for file in members]
    renamed = {file.url: file for file in members}
    return replace(contents, files=FileIndex.of(renamed.get(file.url, file) for file in contents.files))


def _without_wrapper(contents: ArchiveContents) -> ArchiveContents:
    """A zip often has all its split folders in one other, which cannot be given as the source."""
    if not all(file.archive for file in contents.files):
        return contents
    folders = {folder_of(file) for file in contents.files if suffix(file) in KINDS}
    wrapper = urls.common_folder([f"{folder}/" for folder in folders])
    splits = {split_of_folder(folder[len(wrapper) :].partition("/")[0]) for folder in folders}
    if not wrapper or None in splits or len(splits) < 2:
        return contents
    renamed = (msgspec.structs.replace(it, name=it.name.removeprefix(wrapper)) for it in contents.files)
    return replace(contents, files=FileIndex.of(renamed))


class Chooser:
    """`named` are the URLs that were given. `tables` are those of them that are tables and name media."""

    def __init__(self, request: PlanRequest, named: list[str], tables: list[SourceFile]) -> None:
        self._request, self._named, self._tables = request, named, tables
        self._options, self._tars = request.reading.options, list(filter(is_tar, request.without_media))

    def _opened(self, with_tars: bool = True, keeps_apart: bool = False) -> ArchiveContents:
        """Beside loose media, a tar is taken for the download that was unpacked, and stays closed."""
        return open_archives(self._request, with_tars and not _media_count(self._request), keeps_apart)

    def _folder(self, with_tars: bool) -> SourceChoice:
        if self._options.metadata and with_tars and self._tars:  # its rows name members
            return SourceChoice("folder", FolderSource(self._tables), self._opened(keeps_apart=True))
        return SourceChoice("folder", FolderSource(self._tables), _without_top_folder(self._opened(with_tars)))

    def _layout(self, kind: str) -> SourceChoice:
        return SourceChoice(kind, LAYOUTS[kind](), self._opened(keeps_apart=kind == "nemo" and self._is_tarred_nemo()))

    def _is_tarred_nemo(self) -> bool:
        return bool(self._tars) and is_tarred(self._request)

    def _recognised(self, contents: ArchiveContents) -> str | None:
        request = self._request.with_files(contents.files)
        return next((kind for kind, layout in LAYOUTS.items() if layout().recognises(request)), None)

    def named(self, kind: str) -> SourceChoice:
        if kind == "tar":
            return SourceChoice(kind, TarSource(self._named), ArchiveContents(self._request.files))
        if kind == "folder" or (kind == "table" and self._tables):
            return self._folder(with_tars=True)
        if kind == "table":
            has_tables = any(table_format(file.name) for file in self._request.without_media)
            return SourceChoice(
                kind, TableSource(self._named), ArchiveContents(self._request.files) if has_tables else self._opened()
            )
        if kind == "export":
            return SourceChoice(kind, LAYOUTS[kind](), ArchiveContents(self._request.files))
        if kind in LAYOUTS:
            return self._layout(kind)
        source = plug_in(kind)
        return SourceChoice(
            kind, source, self._opened() if source.opens_archives else ArchiveContents(self._request.files)
        )

    def _among_tars(self) -> SourceChoice:
        """Only a tar that does not start like a WebDataset is searched for a layout, and only where that is cheap."""
        request, first = self._request, next(filter(self._request.is_new, self._tars), self._tars[0])
        if self._is_tarred_nemo():
            return self._layout("nemo")
        if not are_given_tables_listed(request):  # so they lie in a tar
            contents = self._opened()
            kind = self._recognised(contents)
            return SourceChoice(kind, LAYOUTS[kind](), contents) if kind else self._folder(with_tars=True)
        glance = TarSample.at(first, request.reading.files)
        is_hinted = any(map(NAME_IN_A_TAR.search, glance.names))
        if is_hinted or glance.is_like_a_folder or self._options.metadata:
            if kind := self._recognised(self._opened(with_tars=False)):
                return self._layout(kind)
            if self._options.metadata:
                return self._folder(with_tars=True)
            is_cheap = (urls.is_local(first.url) and not glance.is_packed) or sum(
                it.size for it in self._tars
            ) < _PACKED_BYTES_SEARCHED
            if is_hinted or (is_cheap and len(self._tars) <= _MOST_TARS_SEARCHED):
                with suppress(SourceError):  # a damaged tar may still give most of its samples
                    contents = self._opened()
                    if kind := self._recognised(contents):
                        return SourceChoice(kind, LAYOUTS[kind](), contents)
        if self._options.pair or self._options.label_depth:
            return self._folder(with_tars=True)
        if not self._options.key_at:
            glance.check_is_no_tarred_folder(first, len(self._tars))
        if not request.is_plain:
            self._check_beside_tars(glance)
        return SourceChoice("tar", TarSource(self._named), ArchiveContents(request.files))

    def _check_beside_tars(self, glance: TarSample) -> None:
        """Refuse annotations, media and zips that lie beside WebDataset tars."""
        request = self._request
        others = request.files.where(lambda file: not is_tar(file))
        loose = others.where(lambda file: suffix(file) in (*KINDS, "zip") and not is_illustration(file))
        if len(loose) > _MOST_PREVIEWS or sum(file.size for file in loose) > sum(tar.size for tar in self._tars):
            raise SourceError(
                f"{loose[0].name} and other files beside {self._tars[0].name} would be left out. "
                "To read them, give --kind folder; to read only the tars, --kind tar"
            )
        stems = {tar.url.rpartition(".tar")[0] for tar in self._tars}
        has_own_metadata = any(name.endswith(".json") for name in glance.names)

        def repeats_a_tar(file: SourceFile) -> bool:
            return has_own_metadata and file.url.rpartition(".")[0] in stems

        unread = others.where(lambda file: suffix(file) not in KINDS and not repeats_a_tar(file))
        has_only_media = all(map(kind_of, glance.names))
        check_no_annotations(request.reading, unread, glance.names, "--kind tar", tables_are_data=has_only_media)

    def automatic(self) -> SourceChoice:
        if LAYOUTS["export"]().recognises(self._request):
            return self.named("export")
        if self._tars:
            return self._among_tars()
        contents = self._opened(with_tars=False)
        request = self._request.with_files(contents.files)
        if not (self._options.pair or self._options.label_depth) and (kind := self._recognised(contents)):
            return SourceChoice(kind, LAYOUTS[kind](), contents)
        is_described = self._tables or self._options.metadata or any(map(is_metadata, request.without_media))
        has_tables = not is_described and any(table_format(file.name) for file in request.without_media)
        if has_tables and (not _media_count(request) or self._is_repository(request)):
            return SourceChoice("table", TableSource(self._named), contents)
        self._check_has_one_config(request)
        if is_described or self._options.label_depth:
            return SourceChoice("folder", FolderSource(self._tables), contents)
        return SourceChoice("folder", FolderSource(), _without_wrapper(contents))

    @staticmethod
    def _check_has_one_config(request: PlanRequest) -> None:
        try:
            card, _, configs = read_card(request.without_media, request.reading)
        except SourceError:  # a README that is no card
            return
        if card and len(configs) > 1 and not request.reading.options.metadata:
            request.refuse_unless_plain(
                f"{card.name} has the configs {', '.join(list(configs)[:5])}, whose media is all taken together",
                "For one of them, give its folder as the source; for all, --kind folder",
            )

    @staticmethod
    def _is_repository(request: PlanRequest) -> bool:
        """One of the Hub's, whose few pictures belong to its card."""
        if _media_count(request) > MOST_ILLUSTRATIONS:
            return False
        pictures = [file for file in request.files if suffix(file) in KINDS]
        found = find_repository(request.files, request.reading)
        if found.is_marked or not all(map(is_illustration, pictures)):
            return found.is_marked
        return not any(column_of_files(first_row(request.reading, table)) for table in list(found.splits)[:1])
