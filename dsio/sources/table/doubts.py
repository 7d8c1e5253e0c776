"""Signs that a folder's tables are not one whole dataset, as their rows are taken to be."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from dsio.sources.files import SourceFile
from dsio.sources.interface import Reading
from dsio.sources.splits import DEFAULT
from dsio.sources.table.formats import first_row
from dsio.storage import urls

_NUMBERED = re.compile(r"(.*)-(\d{5})-of-(\d{5})[^/]*")
_PARTITION = re.compile(r"(?:^|/)(\w+)=[^/]*/")
_TABLES_OPENED = 4


def _series(files: list[SourceFile]) -> list[SourceFile]:
    """One of each run of files whose names differ only in their numbers."""
    stems = (urls.base_name(file.name).partition(".")[0] for file in files)
    return list({re.sub(r"[0-9a-f]*\d[0-9a-f]*", "", stem): it for stem, it in zip(stems, files, strict=True)}.values())


def about_joined(split: str, files: list[SourceFile]) -> Iterator[str]:
    """Parts of a training set belong together. Two sets for testing seldom do."""
    if split != DEFAULT and len(series := _series(files)) > 1:
        yield (
            f"{series[0].name} and {series[1].name} are both put in {split!r}. "
            "To keep them apart, convert each with its own --split, and --append"
        )


def _about_missing_shards(files: list[SourceFile]) -> Iterator[str]:
    found = defaultdict[tuple[str, str], set[int]](set)
    for match in filter(None, (_NUMBERED.fullmatch(file.name) for file in files)):
        found[match[1], match[3]].add(int(match[2]))
    for (stem, count), numbers in found.items():
        if len(numbers) < int(count):
            yield f"the source has only {len(numbers):,} of the {int(count):,} files {stem}-…-of-{count}"


def doubts(reading: Reading, splits: Mapping[SourceFile, str]) -> Iterator[str]:
    """For all tables that are data, each with its split."""
    yield from _about_missing_shards(list(splits))
    match = next(filter(None, (_PARTITION.search(file.name) for file in splits)), None)
    if match and match[1] != "split":
        yield f"folders such as {match[0].strip('/')} give no column; {match[1]!r} is kept only if the files hold it"
    for split in dict.fromkeys(splits.values()):
        files = [file for file in splits if splits[file] == split]
        yield from about_joined(split, files)
        if 1 < len(series := _series(files)) <= _TABLES_OPENED:
            first, *others = (first_row(reading, file).keys() for file in series)
            for file, names in zip(series[1:], others, strict=True):
                if names - first and first - names:
                    yield f"{series[0].name} and {file.name} have other columns, and their rows are stacked, not joined"
                    break
