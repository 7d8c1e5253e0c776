"""Reads LibriSpeech: each SUBSET/SPEAKER/CHAPTER/ folder contains FLAC files and a transcript with a line for each."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from dsio import plugins
from dsio.plugins import Audio, Batch, Fault, Plan, PlanRequest, ReadContext, Source, SourceFile, Unit, urls

_TRANSCRIPT = re.compile(r"(?:^|/)(\d+)-(\d+)\.trans\.txt$")
_SUBSET = re.compile(r"(train|dev|test)((?:-\w+)*)")
_ABOUT_THE_CORPUS = ("BOOKS.TXT", "CHAPTERS.TXT", "SPEAKERS.TXT")
_FEATURES = {"audio": Audio(), "id": "string", "text": "string", "speaker_id": "int64", "chapter_id": "int64"}


def _split(transcript: SourceFile) -> str:
    """Return a transcript's split. `dev-clean` becomes `validation.clean`, since a split name has no hyphens."""
    subset = _SUBSET.fullmatch(urls.base_name(transcript.url.rsplit("/", 3)[0]))
    return subset[1].replace("dev", "validation") + subset[2].replace("-", ".") if subset else "train"


def _rows(reading: ReadContext, transcript: SourceFile, clips: list[SourceFile]) -> Iterator[dict[str, Any] | Fault]:
    speaker, chapter = map(int, _TRANSCRIPT.findall(transcript.name)[0])
    by_stem = {urls.without_extension(urls.base_name(clip.name)): clip for clip in clips}
    unnamed = set(by_stem)
    with plugins.open_text(reading, transcript) as lines:
        for line in filter(str.strip, lines):
            stem, *text = line.strip().split(None, 1)
            unnamed.discard(stem)
            if stem not in by_stem:
                yield Fault("missing file", f"there is no sound for {stem!r:.80}")
                continue
            row = {"audio": by_stem[stem].url, "id": stem, "text": "".join(text)}
            yield plugins.fault_of_file(by_stem[stem]) or row | {"speaker_id": speaker, "chapter_id": chapter}
    if unnamed:
        reading.notes.ignored += len(unnamed)
        reading.notes.warn(
            "untranscribed", f"ignored sound that has no transcript, such as {by_stem[min(unnamed)].name}"
        )


class Chapters(Unit, frozen=True, gc=False):
    """Reads some chapters. Each is a list of its transcript followed by its clips."""

    is_repeatable = True

    chapters: list[list[SourceFile]]

    def sample_count(self) -> int:
        return sum(len(chapter) - 1 for chapter in self.chapters)

    def read(self, reading: ReadContext) -> Iterator[Batch]:
        for transcript, *clips in self.chapters:
            reading.files.add(clips)
            yield from reading.rows(_rows(reading, transcript, clips), transcript, _FEATURES, is_whole=True)


class LibriSpeech(Source):
    title = "LibriSpeech"
    opens_archives = True
    uses = ("encoding",)
    tar_member_pattern = r"LibriSpeech/|\d+/\d+/\d+-\d+[-.]"

    def recognises(self, request: PlanRequest) -> bool:
        return any(file.name.endswith(".trans.txt") and _TRANSCRIPT.search(file.name) for file in request.without_media)

    def plan(self, request: PlanRequest) -> Plan:
        clips = defaultdict[str, list[SourceFile]](list)
        for file in request.files:
            if isinstance(plugins.kind_of(file.name), Audio):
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
        known = [file for file in request.files if urls.base_name(file.name) in _ABOUT_THE_CORPUS]
        plan = request.plan_of(units, used, known)
        plan.why_media_is_ignored = "in folders without a transcript"
        return plan
