"""Opening sound and video with FFmpeg, and finding what a file holds. PyAV is imported when first needed."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

from dsio.errors import MediaError, TypeMismatch
from dsio.features.media.encoded import StoredMedia
from dsio.features.media.framing import transport_packet_size
from dsio.features.types import Audio, File, Video
from dsio.storage.parallel import in_threads

_FILES_PROBED = 8


@contextmanager
def decoding(value: StoredMedia, what: str) -> Iterator[None]:
    """Turns FFmpeg's errors into one that names the file."""
    import av

    try:
        yield
    except (av.FFmpegError, OSError, ValueError) as error:
        raise MediaError(f"{value} cannot be decoded as {what}: {error}") from None


def open_container(file: BinaryIO, seeks_by_size: bool = False) -> Any:
    """FFmpeg gets no protocol, so a playlist cannot make it open the files and URLs that it names."""
    import av

    file.seek(0)
    options = {"protocol_whitelist": "none"} | ({"fflags": "+fastseek"} if seeks_by_size else {})
    return av.open(file, "r", container_options=options, metadata_errors="replace")


def is_mp4(container: Any) -> bool:
    """Or QuickTime, which FFmpeg does not tell from it."""
    return bool(container.format.name.startswith("mov,"))


def _default_first(streams: Iterable[Any]) -> list[Any]:
    from av.stream import Disposition

    return sorted(streams, key=lambda stream: not stream.disposition & Disposition.default)


def picture_streams(container: Any) -> list[Any]:
    """The video streams, without cover art. The first is the one that a player shows."""
    from av.stream import Disposition

    return _default_first(it for it in container.streams.video if not it.disposition & Disposition.attached_pic)


def sound_streams(container: Any) -> list[Any]:
    """The first is the one that a player plays."""
    return _default_first(container.streams.audio)


def content_kind(value: StoredMedia, extension: str) -> File | None:
    """Of a file whose extension promises video. None for a `.ts` that is no media, such as TypeScript."""
    try:
        with value.open() as file, decoding(value, "video"):
            if extension == "ts" and not transport_packet_size(file):
                return None
            with open_container(file) as container:
                return Audio() if container.streams.audio and not picture_streams(container) else Video()
    except (MediaError, TypeMismatch):
        return Video()  # damaged, so its name is all that there is to go by


def kinds_by_content(values: Sequence[StoredMedia], extension: str) -> list[File | None]:
    """Like `content_kind`, for many. A few are looked into, and all only if those differ. Else one stands for all."""

    def probed(some: Sequence[StoredMedia]) -> list[File | None]:
        return list(in_threads(lambda value: content_kind(value, extension), some))

    sample = probed(values[:: 1 + (len(values) - 1) // _FILES_PROBED])
    if len(sample) == len(values):
        return sample
    return sample[:1] if len(set(sample)) == 1 else probed(values)
