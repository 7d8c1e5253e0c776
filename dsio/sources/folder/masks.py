"""Detects media files that are the masks or targets of other files, and so are not samples themselves."""

import posixpath
import re
from collections.abc import Iterable
from itertools import islice

from dsio.sources.files import SourceFile, folder_of
from dsio.sources.folder.split_folders import parse_split_name
from dsio.sources.folder.structure import FolderStructure
from dsio.sources.interface import PlanRequest
from dsio.sources.splits import words_in
from dsio.storage import urls

_TARGET = re.compile(r"masks?|labels?|\w*annot\w*|seg|segmentations?|depths?|gts?|(ground)?truths?|trimaps?|mattes?")
_INPUT = re.compile(r"(jpeg)?images?|imgs?|rgb|photos?|frames|inputs?")
# These words can also be classes, so their folders are pairs only if they contain files with the same names.
_PAIRS = (("noisy", "clean"), ("input", "target"), ("inputs", "targets"), ("lr", "hr"), ("blur", "sharp"))
_MASK_SUFFIX = re.compile(r"(.+?)[-_.](mask|gt|seg|segmentation|label)s?(_\d+)?", re.IGNORECASE)
_SAMPLE_FILES = 1000


def _first_matching(pattern: re.Pattern[str], parts: list[str]) -> str | None:
    return next((part for part in parts if any(map(pattern.fullmatch, words_in(part)))), None)


def _mask_folders(paths: list[list[str]]) -> tuple[str, str] | None:
    """Return the names of an input folder and a mask folder, or None, as for the classes `mask` and `no_mask`."""
    with_target = [(parts, _first_matching(_TARGET, parts)) for parts in paths]
    masks = [(parts, name) for parts, name in with_target if name]
    for mask_parts, mask in masks[:20]:
        for parts in (parts for parts, name in with_target if not name):
            own = [part for part in parts if part not in mask_parts]
            if image := _first_matching(_INPUT, own):
                return image, mask
            if len(own) == 1 and parse_split_name(own[0]) and mask.startswith(own[0]):  # train and train_masks
                return own[0], mask
    return None


def _stem(file: SourceFile) -> str:
    return posixpath.basename(file.name).rpartition(".")[0]


def _most_are_among(stems: set[str], files: Iterable[SourceFile]) -> bool:
    return bool(stems) and 2 * len({stem for stem in map(_stem, files) if stem in stems}) > len(stems)


def _paired_folders(structure: FolderStructure, paths: list[list[str]]) -> tuple[str, str] | None:
    """Return two folder names such as `noisy` and `clean` if most file stems of the first recur in the second."""
    by_word = {word: part for parts in paths for part in parts for word in words_in(part)}

    def files_in(word: str) -> Iterable[SourceFile]:
        folders = {folder for folder in structure.folders if word in words_in(folder)}
        return (file for file in structure.media if folder_of(file) in folders)

    for first, second in _PAIRS:
        are_present = first in by_word and second in by_word and by_word[first] != by_word[second]
        if are_present and _most_are_among(set(map(_stem, islice(files_in(first), _SAMPLE_FILES))), files_in(second)):
            return by_word[first], by_word[second]
    return None


def _mask_by_name(structure: FolderStructure) -> SourceFile | None:
    """Return a file such as `7_mask.png`, if most files that are named this way have a matching `7.png`."""
    sample = islice(structure.media, 0, None, len(structure.media) // (20 * _SAMPLE_FILES) * 2 + 1)
    masks = {match[1]: file for file in sample if (match := _MASK_SUFFIX.fullmatch(_stem(file)))}
    return next(iter(masks.values())) if _most_are_among(set(masks), structure.media) else None


def check_no_masks(request: PlanRequest, structure: FolderStructure) -> None:
    """Refuse media in which images and their masks would become separate rows."""
    common = urls.common_folder([f"{folder}/" for folder in structure.folders])
    paths = [folder[len(common) :].split("/") for folder in sorted(structure.folders)]
    plain = "for a row for each file, --kind folder"
    if pair := _mask_folders(paths) or _paired_folders(structure, paths):
        columns = (re.sub(r"\W+", "_", re.sub("(?<!s)s$", "", name.lower())) for name in pair)
        flag = ",".join(f"{column}={name}" for column, name in zip(columns, pair, strict=True))
        request.refuse_unless_plain(
            f"{pair[1]} looks like a folder of masks or targets for {pair[0]}, but each file is a row of its own",
            f"To join the files of one name, give --pair {flag}; {plain}",
        )
    elif mask := _mask_by_name(structure):
        request.refuse_unless_plain(
            f"{mask.name} looks like the mask of another file, but is a row of its own",
            f"To join them, give a table with both paths as --metadata, or folders for --pair; {plain}",
        )
