"""Reading one tar: in one pass where its samples lie in order, else through an index."""

from collections.abc import Iterator

import msgspec

from dsio.errors import SourceError
from dsio.sources.batch import Batch
from dsio.sources.context import Context
from dsio.sources.files import SourceFile
from dsio.sources.plan import Reread
from dsio.sources.tar.findings import Findings
from dsio.sources.tar.headers import Members
from dsio.sources.tar.index import Ending, whole_samples
from dsio.sources.tar.indexed import gather, index_samples
from dsio.sources.tar.one_pass import NotInOnePass, OnePass
from dsio.sources.tar.samples import group
from dsio.sources.tar.stream import SPOOLED_IN_MEMORY, open_tar, seekable
from dsio.storage import urls


class TarPart(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A whole tar; or, of a large one, a range of bytes or the members of some samples."""

    file: SourceFile
    start: int = 0
    stop: int | None = None
    members: bytes | None = None


def read_tar(context: Context, part: TarPart) -> Iterator[Batch]:
    if part.members is not None:
        with context.files.open(part.file.url) as file:
            yield from gather(context, file, group(Members.from_bytes(part.members), context.options), part.file.url)
        return
    if not context.careful or part.start or part.stop:
        try:
            with open_tar(context.files, part.file, part.start) as stream:
                yield from OnePass(context, stream, part.file, part.start, part.stop).batches()
            return
        except NotInOnePass as obstacle:
            _check_can_start_again(context, part, obstacle)
    yield from _through_an_index(context, part.file)


def _check_can_start_again(context: Context, part: TarPart, obstacle: NotInOnePass) -> None:
    url = urls.public(part.file.url)
    if part.start or part.stop:
        raise SourceError(f"{url} changed after the job was planned ({obstacle}); run the command again")
    needs_no_disk = part.file.size < SPOOLED_IN_MEMORY // 4 or (urls.is_local(url) and url.endswith(".tar"))
    if context.streaming and (obstacle.has_counted or not needs_no_disk):
        raise SourceError(f"{url} cannot be streamed: {obstacle}. Convert it instead, which reads it twice")
    if obstacle.has_counted:
        raise Reread


def _through_an_index(context: Context, tar: SourceFile) -> Iterator[Batch]:
    findings = Findings(context, tar)
    with open_tar(context.files, tar) as stream, seekable(stream, tar, context.ledger.check_stop) as file:
        if stream.corruption:
            findings.finish(Ending(stream.corruption, 0, False), stream)
            return
        samples, end = index_samples(context, file, findings)
        context.ledger.counts.ignored += len(samples.strays)
        whole = whole_samples(samples, end, 1)
        yield from gather(context, file, whole, findings.url)
        findings.finish(end, stream, len(samples) - len(whole))
