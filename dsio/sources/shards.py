"""Refusing a download that lacks some of its numbered shards."""

import re
from collections import defaultdict
from collections.abc import Iterable

from dsio.sources.files import SourceFile
from dsio.sources.interface import PlanRequest

_NUMBERED = re.compile(r"(.*[-_./]|)(\d+)[-_]of[-_](\d+)[^/]*")


def check_no_shard_is_missing(request: PlanRequest, files: Iterable[SourceFile], plain: str) -> None:
    """Refuse if names such as `train-00001-of-00003` count more files than there are. `plain` is the flag to go on."""
    found = defaultdict[tuple[str, str], set[int]](set)
    for match in filter(None, (_NUMBERED.fullmatch(file.name) for file in files)):
        found[match[1], match[3]].add(int(match[2]))
    for (stem, count), numbers in found.items():
        if len(numbers) < int(count):
            request.refuse_unless_plain(
                f"the source has only {len(numbers):,} of the {int(count):,} files {stem}…-of-{count}",
                f"Finish the download. To take what is there, name the files, or give {plain}",
            )
