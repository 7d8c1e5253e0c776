"""Detects incomplete downloads: missing shards, Git LFS pointers, broken links and empty media files."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice

from dsio.batch import Fault
from dsio.errors import SourceError
from dsio.media.kinds import KINDS
from dsio.sources.files import SourceFile, SourceFiles, suffix
from dsio.sources.interface import PlanRequest

EMPTY_MEDIA = "empty file"
POINTER_SIZES = range(126, 140)  # a Git LFS pointer has two lines of fixed length, and a size of 1 to 14 digits
_MAX_POINTERS_READ = 3
_NUMBERED = re.compile(r"(.*[-_./]|)(\d+)[-_]of[-_](\d+)[^/]*")


def check_no_shard_is_missing(request: PlanRequest, files: Iterable[SourceFile], bypass: str) -> None:
    """Refuse an incomplete `00001-of-00003` series, suggesting the flag `bypass`. Only warn if `request.is_plain`."""
    found = defaultdict[tuple[str, str], set[int]](set)
    for match in filter(None, (_NUMBERED.fullmatch(file.name) for file in files)):
        found[match[1], match[3]].add(int(match[2]))
    for (stem, count), numbers in found.items():
        if len(numbers) < int(count):
            request.refuse_unless_plain(
                f"the source has only {len(numbers):,} of the {int(count):,} files {stem}…-of-{count}",
                f"Finish the download. To take what is there, name the files, or give {bypass}",
            )


def check_are_fetched(storage: SourceFiles, files: Iterable[SourceFile]) -> None:
    """Raise `SourceError` if a file is a Git LFS pointer. Only the first few files of a pointer's size are read."""
    suspects = (file for file in files if file.size in POINTER_SIZES and file.archive is None)
    for file in islice(suspects, _MAX_POINTERS_READ):
        if storage.read(file.url).startswith(b"version https://git-lfs"):
            raise SourceError(f"{file.name} is only a pointer of Git LFS; fetch its content with: git lfs pull")


def fault_of_file(file: SourceFile) -> Fault | None:
    """Return the fault if `file` is a broken link or an empty media file, or else None."""
    if file.size < 0:
        return Fault("missing file", f"{file.name} is a link that leads nowhere")
    if file.size == 0 and suffix(file) in KINDS:
        return Fault(EMPTY_MEDIA, f"{file.name} is empty")
    return None
