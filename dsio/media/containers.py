"""Opens audio and video containers with FFmpeg and lists their streams. PyAV is imported on first use."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

from dsio.errors import MediaError, TypeMismatch
from dsio.media.encoded import StoredMedia
from dsio.media.framing import transport_packet_size
from dsio.schema.types import Audio, File, Video
from dsio.storage.parallel import in_threads

_FILES_PROBED = 8


@contextmanager
def decoding(value: StoredMedia, what: str) -> Iterator[None]:
    """Convert FFmpeg's errors into a `MediaError` that names the file."""
    import av

    try:
        yield
    except (av.FFmpegError, OSError, ValueError) as error:
        raise MediaError(f"{value} cannot be decoded as {what}: {error}") from None


def open_container(file: BinaryIO, seeks_by_size: bool = False) -> Any:
    """Open a file with all FFmpeg protocols disabled, so that a playlist cannot open the files and URLs it names."""
    import av

    file.seek(0)
    options = {"protocol_whitelist": "none"} | ({"fflags": "+fastseek"} if seeks_by_size else {})
    return av.open(file, "r", container_options=options, metadata_errors="replace")


def is_mp4(container: Any) -> bool:
    """Return whether the container is MP4 or QuickTime, which FFmpeg does not distinguish."""
    return bool(container.format.name.startswith("mov,"))


def _default_first(streams: Iterable[Any]) -> list[Any]:
    from av.stream import Disposition

    return sorted(streams, key=lambda stream: not stream.disposition & Disposition.default)


def video_streams(container: Any) -> list[Any]:
    """Return the video streams except cover art, with the default stream first."""
    from av.stream import Disposition

    videos = (video for video in container.streams.video if not video.disposition & Disposition.attached_pic)
    return _default_first(videos)


def audio_streams(container: Any) -> list[Any]:
    return _default_first(container.streams.audio)


def content_kind(value: StoredMedia, extension: str) -> File | None:
    """Probe a file with a video extension. Return `Video`, `Audio` if audio-only, or None for a TypeScript `.ts`."""
    try:
        with value.open() as file, decoding(value, "video"):
            if extension == "ts" and not transport_packet_size(file):
                return None
            with open_container(file) as container:
                return Audio() if container.streams.audio and not video_streams(container) else Video()
    except (MediaError, TypeMismatch):
        return Video()  # The file is damaged, so only its extension can decide.


def kinds_by_content(values: Sequence[StoredMedia], extension: str) -> list[File | None]:
    """Probe files for their media types. Return one per file, or a one-item list if a sample of 8 all agree."""

    def probe(files: Sequence[StoredMedia]) -> list[File | None]:
        return list(in_threads(lambda value: content_kind(value, extension), files))

    sample = probe(values[:: 1 + (len(values) - 1) // _FILES_PROBED])
    if len(sample) == len(values):
        return sample
    return sample[:1] if len(set(sample)) == 1 else probe(values)
