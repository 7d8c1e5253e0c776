"""Reads one tar: sequentially if its samples are contiguous, and otherwise through an index."""

from collections.abc import Iterator

import msgspec

from dsio.batch import Batch
from dsio.errors import SourceError
from dsio.sources.files import SourceFile
from dsio.sources.interface import ReadContext
from dsio.sources.tar.damage import DamageCheck
from dsio.sources.tar.headers import Members
from dsio.sources.tar.index import TarEnding, complete_samples
from dsio.sources.tar.indexed import index_samples, read_samples
from dsio.sources.tar.one_pass import OnePass
from dsio.sources.tar.samples import group
from dsio.sources.tar.stream import SPOOLED_IN_MEMORY, open_tar, seekable
from dsio.storage import urls


class TarPart(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Identifies a whole tar, a byte range of a tar, or the members of some of its samples."""

    file: SourceFile
    start: int = 0
    stop: int | None = None
    members: bytes | None = None


def read_tar(reading: ReadContext, part: TarPart) -> Iterator[Batch]:
    if part.members is not None:
        samples = group(Members.from_bytes(part.members), reading.options.key_at)
        with reading.files.open(part.file.url) as file:
            yield from read_samples(reading, file, samples, part.file.input_url)
        return
    if not reading.careful or part.start or part.stop:
        with open_tar(reading.files, part.file, part.start, part.stop) as stream:
            one_pass = OnePass(reading, stream, part.file, part.start, part.stop)
            obstacle = yield from one_pass.batches()
        if obstacle is None:
            return
        _check_can_restart(reading, part, obstacle, one_pass.has_counted)
        if one_pass.has_counted:
            reading.notes.must_start_over = True
            return
    yield from _read_indexed(reading, part.file)


def _check_can_restart(reading: ReadContext, part: TarPart, obstacle: str, has_counted: bool) -> None:
    url = urls.public(part.file.url)
    if part.start or part.stop:
        raise SourceError(f"{url} changed after the job was planned ({obstacle}); run the command again")
    needs_no_disk = part.file.size < SPOOLED_IN_MEMORY // 4 or (urls.is_local(url) and url.endswith(".tar"))
    if reading.streaming and (has_counted or not needs_no_disk):
        raise SourceError(f"{url} cannot be streamed: {obstacle}. Convert it instead, which reads it twice")


def _read_indexed(reading: ReadContext, tar: SourceFile) -> Iterator[Batch]:
    damage = DamageCheck(reading, tar)
    with open_tar(reading.files, tar) as stream, seekable(stream, tar, reading.notes.check_stop) as file:
        if stream.corruption:
            yield from damage.finish(TarEnding(stream.corruption, 0, False), stream)
            return
        samples, end = index_samples(reading, file, damage)
        reading.notes.ignored += len(samples.ignored_headers)
        complete = complete_samples(samples, end, 1)
        yield from read_samples(reading, file, complete, damage.url)
        yield from damage.finish(end, stream, len(samples) - len(complete))
