"""Detects from its members' names that a tar is not a WebDataset, or that its keys do not end at the first dot."""

from collections import Counter

import numpy as np
import pyarrow.compute as pc

from dsio.errors import SourceError
from dsio.media.kinds import KINDS, column_name
from dsio.schema.columnar import raw_bytes
from dsio.sources.files import SourceFile
from dsio.sources.interface import ReadContext
from dsio.sources.parsing.fields import extension_of, is_typed
from dsio.sources.splits import split_of_path
from dsio.sources.tar.samples import Samples

_HELD_OUT_FOLDER = r"(?i)(^|/)(test|testing|val|valid|validation|dev|eval|evaluation)/"


def _check_is_webdataset(samples: Samples, counts: dict[str, int], tar: str) -> None:
    kinds: Counter[str] = Counter()
    for column, count in counts.items():
        extension = extension_of(column)
        kinds[column_name(KINDS[extension]) if extension in KINDS else extension] += count
    members = len(samples.members)
    untyped = sum(count for column, count in counts.items() if not is_typed(extension_of(column)))
    shares_nothing = members > 1 and members == len(samples) == len(kinds)
    if shares_nothing or (members < 1.3 * len(samples) and len(kinds) >= 3 and untyped > members / 2):
        raise SourceError(
            f"{tar} is not a WebDataset: its members share neither keys nor types "
            f"({', '.join(samples.members.names[:3].to_pylist())}, …). If it is a tarred folder, give --kind folder; "
            "to read it as it is, --key-at first-dot"
        )


def _dots_make_columns(samples: Samples, dotted: dict[str, int], is_whole: bool) -> bool:
    """Return whether extra dots create bogus columns, as with 1700000000.125.jpg or cat.1.jpg."""
    if is_whole and len(samples) <= 2 and len(dotted) > 100:
        return True
    if len(samples) > 1 and len(dotted) == len(samples.members) >= 4:
        return True
    return len(samples) > 1 and len(dotted) >= 8 and max(dotted.values()) <= max(1, len(samples) // 4)


def check_no_split_folder(reading: ReadContext, samples: Samples, tar: SourceFile) -> None:
    """Refuse a tar with a folder such as `test/` if no path or option sets a split: its rows would join `train`."""
    options = reading.options
    if options.kind != "auto" or options.split or ord("/") not in raw_bytes(samples.keys)[0]:
        return
    held_out = samples.keys.filter(pc.match_substring_regex(samples.keys, _HELD_OUT_FOLDER))
    if len(held_out) and not split_of_path(tar.name):
        raise SourceError(
            f"{tar.name} holds {held_out[0]}, but a folder inside a WebDataset sets no split. To read it as if it "
            "were unpacked, give --kind folder; to put all of it in one split, --split NAME"
        )


def check_names(samples: Samples, tar: str, reading: ReadContext, is_whole: bool) -> None:
    """Refuse names that do not follow the WebDataset convention, unless the user gave `--key-at`."""
    if reading.options.key_at:
        return
    counts = {
        samples.columns[column]: count for column, count in enumerate(np.bincount(samples.column).tolist()) if count
    }
    _check_is_webdataset(samples, counts, tar)
    if dotted := {column: count for column, count in counts.items() if "." in column}:
        example = samples.members.names[int(np.argmax(samples.column == samples.columns.index(next(iter(dotted)))))]
        if _dots_make_columns(samples, dotted, is_whole):
            raise SourceError(
                f"the names in {tar} hold extra dots ({example}), so nearly every file would make a column of its own. "
                "Give --key-at last-dot; or --key-at first-dot if that is meant. "
                "If it is a tarred folder, give --kind folder"
            )
        numbers = {int(first) for column in dotted if (first := column.partition(".")[0]).isdecimal()}
        are_frames = max(numbers, default=0) <= len(numbers)  # Frames are numbered from 0 or 1, without gaps.
        if len(numbers) >= 8 and not are_frames and samples.keys[0].as_py()[-1].isdigit():
            reading.refuse_unless_kind(
                "dots",
                f"names in {tar} such as {example} may hold one number with a dot, which is cut in two",
                "If so, give --key-at last-dot; if not, --key-at first-dot",
            )
