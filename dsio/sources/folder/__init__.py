"""Folders of media, with or without tables that describe it."""

from operator import attrgetter

from dsio.sources.checks.annotations import check_no_annotations
from dsio.sources.files import SourceFile, suffix
from dsio.sources.folder.manifest import Manifest
from dsio.sources.folder.manifest_planning import plan_described
from dsio.sources.folder.media_files import plan_media
from dsio.sources.folder.media_kinds import MEDIA_KINDS
from dsio.sources.folder.pairs import plan_pairs
from dsio.sources.folder.split_assignment import check_each_split_has_rows, finds_splits, with_split_folders
from dsio.sources.folder.split_folders import split_in
from dsio.sources.folder.structure import FolderStructure, split_of
from dsio.sources.interface import Plan, PlanRequest, Source
from dsio.sources.listing.option_files import given_tables
from dsio.sources.splits import DEFAULT, split_of_path
from dsio.sources.table.formats import first_row, is_metadata
from dsio.storage.file_index import FileIndex

TEXT_OPTIONS = ("encoding", "delimiter", "header", "quotes")
TABLE_OPTIONS = (*TEXT_OPTIONS, "metadata", "file_column", "media_root")


def _manifests(request: PlanRequest, layout: FolderStructure, tables: list[tuple[str, SourceFile]]) -> list[Manifest]:
    """`tables` were given by name, each with its split if that was given too."""
    split = request.reading.options.split

    folders = layout.split_folders.splits if layout.split_folders else {}

    def by_place(file: SourceFile) -> str | None:
        if folders:
            return split_in(folders, file.name)
        if not layout.has_splits:
            return DEFAULT
        return split_of(file.name) if "/" in file.name else None

    if not tables:
        layout.check_one_metadata_a_folder()
        return [Manifest(file, split or by_place(file), split_folders=folders) for file in layout.metadata]
    otherwise = None if layout.has_splits or folders else DEFAULT
    return [
        Manifest(file, split or its_split or split_of_path(file.name) or otherwise, split_folders=folders)
        for its_split, file in tables
    ]


def _check_metadata_is_all(request: PlanRequest, layout: FolderStructure) -> None:
    """Refuse annotations beside the metadata files. This reads only a first row, so that a stream does the same."""
    others = layout.others.where(lambda file: not is_metadata(file))
    if not others:
        return
    first = str(first_row(request.reading, layout.metadata[0])).lower()
    unread = others.where(lambda file: f".{suffix(file)}'" not in first)  # rows may name files of any kind
    names = map(attrgetter("name"), layout.media)
    check_no_annotations(request.reading, unread, names, "--kind folder", tables_are_data=False)


class FolderSource(Source):
    """The rows are the tables' where there are any, and otherwise the media files. `tables` are the source itself."""

    opens_archives = True

    def __init__(self, tables: list[SourceFile] | None = None) -> None:
        self._tables = [("", file) for file in tables or ()]

    def plan(self, request: PlanRequest) -> Plan:
        options, tables = request.reading.options, self._tables or given_tables(request)
        metadata = list(filter(is_metadata, request.without_media))  # any in a media root describes something else
        if tables or metadata or options.pair:
            request = request.in_memory()
        folder = FolderStructure(request.reachable_files, request.reading.files)
        folder.metadata = metadata
        if not (folder.media or tables or options.pair or 0 < len(folder.metadata) < len(folder.files)):
            return Plan([], [])
        if options.pair:
            self.uses, self.title = ("pair",), "paired folders"
            return plan_pairs(request, folder)
        if request.beside and not (tables or metadata):
            folder = FolderStructure(request.files, request.reading.files)
        illustrations = FileIndex[SourceFile]()
        if finds_splits(request, folder):
            folder, illustrations = with_split_folders(request, folder, is_described=bool(tables or metadata))
        if tables or metadata:
            self.uses, self.title = TABLE_OPTIONS, "media that a table describes"
            if not (tables or request.is_plain):
                _check_metadata_is_all(request, folder)
            plan = plan_described(request, folder, _manifests(request, folder, tables), known=())
            if not (tables or request.skip or request.reading.streaming or plan.counts.filtered):
                check_each_split_has_rows(request, folder, plan.splits)
        else:
            self.uses, self.title = ("encoding", "drop_labels", "label_depth"), "a folder of media, with no table"
            plan = plan_media(request, folder)
            plan.ignored = FileIndex.concat([FileIndex.of(plan.ignored or ()), illustrations])
            plan.why_media_is_ignored = "beside the split folders"
        plan.shared[MEDIA_KINDS] = folder.media_kinds
        if not (options.split or tables or folder.split_folders):
            plan.warnings += folder.warnings()
        return plan
