"""LibriSpeech: SUBSET/SPEAKER/CHAPTER/ holds FLACs, and one transcript with a line for each."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from dsio.features.media.kinds import kind_of
from dsio.features.types import Audio
from dsio.sources.batch import Batch, Fault
from dsio.sources.files import SourceFile
from dsio.sources.interface import Plan, PlanRequest, ReadContext, Source, Unit
from dsio.sources.table.text import file_encoding, open_text
from dsio.sources.unusable import fault_of_file
from dsio.storage import urls

_TRANSCRIPT = re.compile(r"(?:^|/)(\d+)-(\d+)\.trans\.txt$")
_SUBSET = re.compile(r"(train|dev|test)((?:-\w+)*)")
_ABOUT_THE_CORPUS = ("BOOKS.TXT", "CHAPTERS.TXT", "SPEAKERS.TXT")
_FEATURES = {"audio": Audio(), "id": "string", "text": "string", "speaker_id": "int64", "chapter_id": "int64"}


def _split(transcript: SourceFile) -> str:
    """`dev-clean` is `validation.clean`: a split's name cannot hold a hyphen."""
    subset = _SUBSET.fullmatch(urls.base_name(transcript.url.rsplit("/", 3)[0]))
    return subset[1].replace("dev", "validation") + subset[2].replace("-", ".") if subset else "train"


def _rows(reading: ReadContext, transcript: SourceFile, clips: list[SourceFile]) -> Iterator[dict[str, Any] | Fault]:
    speaker, chapter = map(int, _TRANSCRIPT.findall(transcript.name)[0])
    by_stem = {posixpath.splitext(urls.base_name(clip.name))[0]: clip for clip in clips}
    unnamed = set(by_stem)
    with open_text(reading, transcript, file_encoding(reading, transcript)) as lines:
        for line in filter(str.strip, lines):
            stem, *text = line.strip().split(None, 1)
            unnamed.discard(stem)
            if stem not in by_stem:
                yield Fault("missing file", f"there is no sound for {stem!r:.80}")
                continue
            row = {"audio": by_stem[stem].url, "id": stem, "text": "".join(text)}
            yield fault_of_file(by_stem[stem]) or row | {"speaker_id": speaker, "chapter_id": chapter}
    if unnamed:
        reading.notes.ignored += len(unnamed)
        reading.notes.warn(
            "untranscribed", f"ignored sound that has no transcript, such as {by_stem[min(unnamed)].name}"
        )


class Chapters(Unit, frozen=True, gc=False):
    """Each is its transcript, and then its clips."""

    is_repeatable = True

    chapters: list[list[SourceFile]]

    def sample_count(self) -> int:
        return sum(len(chapter) - 1 for chapter in self.chapters)

    def read(self, reading: ReadContext) -> Iterator[Batch]:
        for transcript, *clips in self.chapters:
            reading.files.add(clips)
            yield from reading.rows(_rows(reading, transcript, clips), transcript, _FEATURES, is_whole=True)


class LibriSpeech(Source):
    """Each subset is a split."""

    title = "LibriSpeech"
    opens_archives = True
    uses = ("encoding",)

    def recognises(self, request: PlanRequest) -> bool:
        return any(it.name.endswith(".trans.txt") and _TRANSCRIPT.search(it.name) for it in request.without_media)

    def plan(self, request: PlanRequest) -> Plan:
        clips = defaultdict[str, list[SourceFile]](list)
        for file in request.files:
            if isinstance(kind_of(file.name), Audio):
                clips[urls.parent(file.url)].append(file)
        by_split = defaultdict[str, list[list[SourceFile]]](list)
        for file in request.files:
            if _TRANSCRIPT.search(file.name) and request.is_new(file):
                by_split[_split(file)].append([file, *clips[urls.parent(file.url)]])
        units = [
            Chapters(split, weight, by_split[split][run])
            for split in sorted(by_split, key=lambda name: (name.partition(".")[0] != "train", name[0] != "v", name))
            for run, weight in request.pack_groups(by_split[split])
        ]
        used = [file for chapters in by_split.values() for chapter in chapters for file in chapter]
        plan = request.plan_of(
            units, used, [it for it in request.files if urls.base_name(it.name) in _ABOUT_THE_CORPUS]
        )
        plan.why_media_is_ignored = "in folders without a transcript"
        return plan
