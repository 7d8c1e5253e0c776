"""Putting each folder of media into its split, and refusing where that would merge splits or lose one."""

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


def finds_splits(request: PlanRequest, layout: FolderStructure) -> bool:
    """Tell whether splits are sought beyond the top folders. A tar needs `--kind folder` to be opened at all."""
    options = request.reading.options
    is_tarred = bool(layout.media) and isinstance(layout.media[0], ArchiveMember)
    return not options.split and (options.kind == "auto" or is_tarred)


def _illustrations(layout: FolderStructure, found: SplitFolders | None) -> FileIndex[SourceFile]:
    """Return the few pictures of a README that lie beside the split folders, if nothing else does."""
    if found and not found.unplaced:
        return FileIndex()
    if found:
        outside = set(found.unplaced)
    else:  # one split, such as train/ beside docs/
        outside = {folder for folder in layout.folders if not find_split_folders([folder])}
        if len(outside) == len(layout.folders):
            return FileIndex()
    files = layout.media.where(lambda file: folder_of(file) in outside)
    return files if len(files) <= MOST_ILLUSTRATIONS and all(map(is_illustration, files)) else FileIndex()


def _check_each_split_is_described(request: PlanRequest, layout: FolderStructure, found: SplitFolders) -> None:
    described = {split_in(found.splits, file.name) for file in layout.metadata}
    if None not in described and (bare := [path for path, split in found.splits.items() if split not in described]):
        request.refuse_unless_plain(
            f"{bare[0]} has no metadata file, as {layout.metadata[0].name} is for its folder, and so it is left out",
            "Give it one, or convert it alone with its own --split and --append; to go without it, give --kind folder",
        )


def check_each_split_has_rows(request: PlanRequest, layout: FolderStructure, with_rows: Collection[str]) -> None:
    """Refuse a split folder of which the metadata files name no media."""
    for folder, split in layout.split_folders.splits.items() if layout.split_folders else ():
        if split not in with_rows:
            request.refuse_unless_plain(
                f"no row of {layout.metadata[0].name} names a file in {folder}, so that split is left out",
                "Convert it alone with its own --split and --append; to go without it, give --kind folder",
            )


def _of_described(request: PlanRequest, layout: FolderStructure) -> SplitFolders | None:
    """Return the split folders of media that tables describe. Media that no row names does not matter there."""
    found = find_split_folders(layout.folders)
    if not layout.metadata or request.reading.options.metadata:
        return found
    if found:
        _check_each_split_is_described(request, layout, found)
    of_tables = find_split_folders(set(map(folder_of, layout.metadata)))
    if of_tables and not of_tables.unplaced:
        return of_tables
    if found and found.unplaced and not _illustrations(layout, found):
        _refuse_unplaced(request, found, is_described=True)
    return found


def _refuse_unplaced(request: PlanRequest, found: SplitFolders, is_described: bool) -> None:
    """Media that lies loose beside the splits is in `train` if a row names it."""
    if unplaced := [folder for folder in found.unplaced if folder or not is_described]:
        where = f"the folder {unplaced[0]}" if unplaced[0] else "the media at the top"
        problem = f"{' and '.join(sorted(found.splits)[:2])} look like splits, and {where} is in none of them"
        request.refuse_unless_plain(problem, _ADVICE)


def with_split_folders(
    request: PlanRequest, layout: FolderStructure, is_described: bool
) -> tuple[FolderStructure, FileIndex[SourceFile]]:
    """Return the layout with its split folders, and the illustrations that were taken out of it."""
    illustrations = FileIndex[SourceFile]()
    if is_described:
        found = _of_described(request, layout)
    else:
        found = find_split_folders(layout.folders)
        if illustrations := _illustrations(layout, found):
            layout = FolderStructure(
                layout.files.where(lambda file: file not in illustrations.as_set), request.reading.files
            )
            found = find_split_folders(layout.folders)
        if found and found.unplaced:
            check_no_masks(request, layout)  # which would be the better explanation
            _refuse_unplaced(request, found, is_described=False)
            found = None
    if found and len(folds := sorted({fold for path in found.splits for fold in _FOLD.findall(path)})) > 1:
        request.refuse_unless_plain(
            f"{folds[0]} and {folds[1]} look like folds, in which one's training rows are another's held-out rows",
            "Give one of them as the source; or, to put everything in one split, --split train",
        )
    if not (found or is_described) and len(zips := layout.zips_named_for_splits()) > 1:
        raise SourceError(
            f"{zips[0]} and {zips[1]} look like splits, but a zip's name sets none. Put the zips into folders called "
            "train, test and so on; or, to put everything in one split, give --split train"
        )
    layout.split_folders = found
    return layout, illustrations
