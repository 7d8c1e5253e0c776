"""Assigns each folder of media to a split, and refuses sources in which that would merge splits or lose one."""

import re
from collections.abc import Collection

from dsio.errors import SourceError
from dsio.sources.files import ArchiveMember, SourceFile, folder_of
from dsio.sources.folder.masks import check_no_masks
from dsio.sources.folder.split_folders import SplitFolders, find_split_folders, split_in
from dsio.sources.folder.structure import FolderStructure
from dsio.sources.interface import PlanRequest
from dsio.sources.listing.side_files import MOST_ILLUSTRATIONS, is_illustration
from dsio.storage.file_index import FileIndex

_FOLD = re.compile(r"(?:^|/)((?:fold|split|cv)[-_]?\d+)/", re.IGNORECASE)
_ADVICE = "Give the folders of the splits as the sources; or, to put everything in one split, --split train"


def _illustrations(structure: FolderStructure, found: SplitFolders | None) -> FileIndex[SourceFile]:
    """Return the README images outside the split folders, if they are few and no other media is outside."""
    if found:
        outside = set(found.unplaced)
    else:  # There may be a single split, such as train/ beside docs/.
        outside = {folder for folder in structure.folders if not find_split_folders([folder])}
    if not outside or outside == structure.folders:
        return FileIndex()
    files = structure.media.where(lambda file: folder_of(file) in outside)
    return files if len(files) <= MOST_ILLUSTRATIONS and all(map(is_illustration, files)) else FileIndex()


def check_each_split_has_rows(request: PlanRequest, structure: FolderStructure, with_rows: Collection[str]) -> None:
    """Refuse the source if a split folder's split is not in `with_rows`, since no metadata row names its media."""
    for folder, split in structure.split_folders.splits.items() if structure.split_folders else ():
        if split not in with_rows:
            request.refuse_unless_plain(
                f"no row of {structure.metadata[0].name} names a file in {folder}, so that split is left out",
                "Convert it alone with its own --split and --append; to go without it, give --kind folder",
            )


def _split_folders_with_tables(request: PlanRequest, structure: FolderStructure) -> SplitFolders | None:
    """Find the split folders, preferring those of the metadata files. Refuse if a split would be lost or merged."""
    found, metadata = find_split_folders(structure.folders), structure.metadata
    if not metadata or request.reading.options.metadata:
        return found
    splits = found.splits if found else {}
    described = {split_in(splits, file.name) for file in metadata}
    if None not in described and (absent := [path for path, split in splits.items() if split not in described]):
        request.refuse_unless_plain(
            f"{absent[0]} has no metadata file, as {metadata[0].name} is for its folder, and so it is left out",
            "Give it one, or convert it alone with its own --split and --append; to go without it, give --kind folder",
        )
    table_folders = find_split_folders(set(map(folder_of, metadata)))
    if table_folders and not table_folders.unplaced:
        return table_folders
    if found and found.unplaced and not _illustrations(structure, found):
        _refuse_unplaced(request, found, has_tables=True)
    return found


def _refuse_unplaced(request: PlanRequest, found: SplitFolders, has_tables: bool) -> None:
    """Refuse media outside the split folders. With tables, media at the top level is allowed."""
    if unplaced := [folder for folder in found.unplaced if folder or not has_tables]:
        where = f"the folder {unplaced[0]}" if unplaced[0] else "the media at the top"
        problem = f"{' and '.join(sorted(found.splits)[:2])} look like splits, and {where} is in none of them"
        request.refuse_unless_plain(problem, _ADVICE)


def assign_split_folders(
    request: PlanRequest, structure: FolderStructure, has_tables: bool
) -> tuple[FolderStructure, FileIndex[SourceFile]]:
    """Detect and set `split_folders`, refusing unclear splits. Return the structure and any README images dropped."""
    options, illustrations = request.reading.options, FileIndex[SourceFile]()
    is_tarred = bool(structure.media) and isinstance(structure.media[0], ArchiveMember)
    # With --kind, only top folders are splits. Tars are exempt, because they need `--kind folder` to be opened at all.
    if options.split or not (options.kind == "auto" or is_tarred):
        return structure, illustrations
    if has_tables:
        found = _split_folders_with_tables(request, structure)
    else:
        found = find_split_folders(structure.folders)
        if illustrations := _illustrations(structure, found):
            files = structure.files.where(lambda file: file not in illustrations.as_set)
            structure = FolderStructure(files, request.reading.files)
            found = find_split_folders(structure.folders)
        if found and found.unplaced:
            check_no_masks(request, structure)  # If the extra folder has masks, that error is more useful.
            _refuse_unplaced(request, found, has_tables=False)
            found = None
    if found and len(folds := sorted({fold for path in found.splits for fold in _FOLD.findall(path)})) > 1:
        request.refuse_unless_plain(
            f"{folds[0]} and {folds[1]} look like folds, in which one's training rows are another's held-out rows",
            "Give one of them as the source; or, to put everything in one split, --split train",
        )
    if not (found or has_tables) and len(zips := structure.zips_named_for_splits()) > 1:
        raise SourceError(
            f"{zips[0]} and {zips[1]} look like splits, but a zip's name sets none. Put the zips into folders called "
            "train, test and so on; or, to put everything in one split, give --split train"
        )
    structure.split_folders = found
    return structure, illustrations
