"""Reads folders of media, with or without tables that describe the media."""

from operator import attrgetter

from dsio.sources.checks.annotations import check_no_annotations
from dsio.sources.files import SourceFile, suffix
from dsio.sources.folder.manifest import Manifest
from dsio.sources.folder.manifest_planning import ManifestPlanner
from dsio.sources.folder.media_files import plan_media
from dsio.sources.folder.pairs import plan_pairs
from dsio.sources.folder.split_assignment import assign_split_folders, check_each_split_has_rows
from dsio.sources.folder.split_folders import split_in
from dsio.sources.folder.structure import FolderStructure, split_of_top_folder
from dsio.sources.interface import Plan, PlanRequest, Source
from dsio.sources.listing.option_files import given_tables
from dsio.sources.splits import DEFAULT_SPLIT, split_of_path
from dsio.sources.tabular.formats import first_row, is_metadata
from dsio.storage.file_index import FileIndex

_TABLE_OPTIONS = ("encoding", "delimiter", "header", "quotes", "metadata", "file_column", "media_root")


def _manifests(structure: FolderStructure, tables: list[tuple[str, SourceFile]]) -> list[Manifest]:
    """Make a `Manifest` of each (split or "", file) in `tables`, or else of each metadata file. Infer its split."""
    folders = structure.split_folders.splits if structure.split_folders else {}

    def split_by_location(file: SourceFile) -> str | None:
        if folders:
            return split_in(folders, file.name)
        if not structure.has_splits:
            return DEFAULT_SPLIT
        return split_of_top_folder(file.name) if "/" in file.name else None

    if not tables:
        structure.check_one_metadata_per_folder()
        return [Manifest(file, split_by_location(file), split_folders=folders) for file in structure.metadata]
    default = None if structure.has_splits or folders else DEFAULT_SPLIT
    return [
        Manifest(file, split or split_of_path(file.name) or default, split_folders=folders) for split, file in tables
    ]


def _check_no_other_annotations(request: PlanRequest, structure: FolderStructure) -> None:
    """Refuse annotation files that the metadata would leave unread. Read only one row, so that streams can check."""
    others = structure.others.where(lambda file: not is_metadata(file))
    if not others:
        return
    first = str(first_row(request.reading, structure.metadata[0])).lower()
    unread = others.where(lambda file: f".{suffix(file)}'" not in first)  # Rows may name files of any type.
    names = map(attrgetter("name"), structure.media)
    check_no_annotations(request.reading, unread, names, "--kind folder", tables_are_data=False)


class FolderSource(Source):
    """Reads media with one row per file, or per row of a metadata table. `tables` are those given as the source."""

    opens_archives = True

    def __init__(self, tables: list[SourceFile] | None = None) -> None:
        self._tables = [("", file) for file in tables or ()]

    def plan(self, request: PlanRequest) -> Plan:
        options, tables = request.reading.options, self._tables or given_tables(request)
        metadata = list(filter(is_metadata, request.without_media))  # A --media-root's metadata is not this source's.
        has_tables = bool(tables or metadata)
        if has_tables or options.pair:
            request = request.in_memory()
        structure = FolderStructure(request.reachable_files, request.reading.files)
        structure.metadata = metadata
        if not (structure.media or tables or options.pair or 0 < len(metadata) < len(structure.files)):
            return Plan([], [])
        if options.pair:
            self.uses, self.title = ("pair",), "paired folders"
            return plan_pairs(request, structure)
        if request.beside and not has_tables:
            structure = FolderStructure(request.files, request.reading.files)
        structure, illustrations = assign_split_folders(request, structure, has_tables)
        if has_tables:
            self.uses, self.title = _TABLE_OPTIONS, "media that a table describes"
            if not (tables or request.is_plain):
                _check_no_other_annotations(request, structure)
            plan = ManifestPlanner(request, structure, _manifests(structure, tables)).plan()
            if not (tables or request.skip or request.reading.streaming or plan.counts.filtered):
                check_each_split_has_rows(request, structure, plan.splits)
        else:
            self.uses, self.title = ("encoding", "drop_labels", "label_depth"), "a folder of media, with no table"
            plan = plan_media(request, structure)
            plan.ignored = FileIndex.concat([FileIndex.of(plan.ignored or ()), illustrations])
            plan.why_media_is_ignored = "beside the split folders"
        if not (options.split or tables or structure.split_folders):
            plan.warnings += structure.warnings()
        return plan
