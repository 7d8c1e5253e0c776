"""Encodes, decodes and checks media values of any kind. Each codec library is imported on first use."""

import functools
import os
import sys
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from dsio import limits
from dsio.errors import MediaError, TypeMismatch
from dsio.media import containers, framing, kinds, segments
from dsio.media.encoded import DISK, StoredMedia
from dsio.media.video_reader import VideoReader
from dsio.schema.types import Audio, File, Image, Video, media_class
from dsio.storage import urls


def recognise(value: Any, is_declared: bool = False) -> File | None:
    """Detect a value's media type, or return None. Samples or frames in plain lists count only if `is_declared`."""
    if isinstance(value, Mapping):
        keys = value.keys() - {"path"}
        if keys == {"array", "sampling_rate"} and (is_declared or _is_array(value["array"])):
            return Audio()
        if keys == {"frames", "fps"} and (is_declared or _is_array(value["frames"])):
            return Video()
        if keys == {"bytes"} and isinstance(value.get("path"), str) and isinstance(value["bytes"], bytes | None):
            return _kind_of_file(value["path"], value["bytes"])
        return None
    if isinstance(value, StoredMedia):
        return value.kind
    if isinstance(value, VideoReader):
        return Video()
    if isinstance(value, os.PathLike):
        return _kind_of_file(os.fsdecode(value), None)
    pillow = sys.modules.get("PIL.Image")
    return Image() if pillow and isinstance(value, pillow.Image) else None


def _kind_of_file(path: str, data: bytes | None) -> File | None:
    """Detect a file's media type by extension, or return None. Local or in-memory videos are checked by content."""
    path = segments.split(path)[0]
    kind = kinds.kind_of(path)
    if kind != Video():
        return kind
    if data is not None:
        return containers.content_kind(StoredMedia(Video(), data, path), urls.extension(path))
    if os.path.isfile(path):
        return _kind_on_disk(os.path.abspath(path), os.stat(path).st_mtime_ns)
    return None if urls.extension(path) == "ts" else kind


@functools.lru_cache(2**12)  # Many rows may name one video. The modification time is only a cache key.
def _kind_on_disk(path: str, modified: int) -> File | None:
    return containers.content_kind(StoredMedia(Video(), None, path), urls.extension(path))


def _is_array(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return hasattr(first, "__array_interface__") or hasattr(first, "__array__")


def file_has_content(path: str, data: bytes) -> bool:
    return (
        urls.is_local(path) and os.path.isfile(path) and os.path.getsize(path) == len(data) and DISK.read(path) == data
    )


def _from_file(kind: File, data: Any, path: Any) -> StoredMedia:
    if not isinstance(data, bytes | bytearray | memoryview | None) or not isinstance(path, str | os.PathLike | None):
        raise TypeMismatch("'bytes' must be bytes, and 'path' a path")
    given_as = path if isinstance(path, str) else None
    data, path = None if data is None else bytes(data), None if path is None else os.fsdecode(path)
    if path is not None and (data is None or file_has_content(path, data)):
        path = urls.absolute(path)
    elif path is not None:  # When the bytes are stored, the path is only a name.
        file = segments.split(path)[0]
        path = urls.identity(file) + path.removeprefix(file)
    return StoredMedia(kind, data, path, given_as=given_as)


def _encode(value: Any, kind: File) -> StoredMedia:
    if isinstance(value, str | os.PathLike):
        return _from_file(kind, None, value)
    if isinstance(value, bytes | bytearray | memoryview):
        return _from_file(kind, value, None)
    if isinstance(value, Mapping) and value and value.keys() <= {"bytes", "path"}:
        return _from_file(kind, value.get("bytes"), value.get("path"))
    if isinstance(kind, Image) and isinstance(value, Mapping) and value.keys() == {"data", "pts"}:
        value = value["data"]  # a frame as `VideoReader` yields it
    is_pixel_array = isinstance(kind, Image) and isinstance(value, np.ndarray | list)
    found = Image() if is_pixel_array else recognise(value, is_declared=True)
    if found is None or not isinstance(found, media_class(kind)):
        what = type(found or value).__name__
        raise TypeMismatch(f"a value of type {what} is not {type(kind).__name__} data")
    if isinstance(value, StoredMedia):
        return value
    if isinstance(value, VideoReader):
        return value._origin
    if isinstance(found, Image):
        from dsio.media import image

        return image.encode(value, kind)
    if isinstance(found, Audio):
        from dsio.media import audio

        return audio.encode(value, kind)
    from dsio.media import video

    return video.encode(value)


def encode(value: Any, kind: File) -> StoredMedia:
    """Wrap a path or bytes, or encode decoded media. Raise `TypeMismatch` if it is not a `kind` or is over 2 GB."""
    encoded = _encode(value, kind)
    if encoded.data is not None and len(encoded.data) > limits.VALUE_BYTES:
        raise TypeMismatch("it is over 2 GB, which no row can hold; save it as a file and give its path")
    return encoded


def decode(value: StoredMedia) -> Any:
    """Decode stored media into a PIL image, an audio dict or a `VideoReader`."""
    if isinstance(value.kind, Image):
        from dsio.media import image

        return image.decode(value)
    if isinstance(value.kind, Audio):
        from dsio.media import audio

        return audio.decode(value)
    return VideoReader(value)


def seconds(value: StoredMedia) -> float:
    """Return the duration of audio or video without decoding it."""
    if isinstance(value.kind, Audio):
        from dsio.media import audio_blocks

        return audio_blocks.seconds(value)
    with VideoReader(value) as reader:
        return reader.get_metadata()["video"]["duration"][0]


def check(value: StoredMedia) -> None:
    """Decode the whole file, and raise `MediaError` if it is damaged or truncated."""
    if isinstance(value.kind, Image):
        decode(value).load()
    elif isinstance(value.kind, Audio | Video):
        from dsio.media import audio_blocks, video

        with value.open() as file:
            if framing.is_truncated(file):
                raise MediaError(f"{value} is cut: it ends before its container does")
        if isinstance(value.kind, Video):
            video.check(value)
        else:
            deque(audio_blocks.blocks(value), maxlen=0)
