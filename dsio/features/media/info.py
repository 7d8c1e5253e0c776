"""What a media file is like, told from its headers where they can be trusted."""

from typing import Any

from dsio.features.media.encoded import StoredMedia
from dsio.features.types import Audio, Columns, File, Image, Value, Video

_INTEGER, _FLOAT = Value("int64"), Value("float64")
_SOUND = {"sampling_rate": _INTEGER, "channels": _INTEGER}
_SIZE = {"width": _INTEGER, "height": _INTEGER}


def info_fields(kind: File) -> Columns:
    """That apply to this kind of media."""
    match kind:
        case Image():
            return {"bytes": _INTEGER, **_SIZE}
        case Audio():
            return {"bytes": _INTEGER, "duration": _FLOAT, **_SOUND}
        case Video():
            return {"bytes": _INTEGER, **_SIZE, "duration": _FLOAT, "fps": _FLOAT, "frames": _INTEGER, **_SOUND}
    return {"bytes": _INTEGER}


def media_info(value: StoredMedia) -> dict[str, Any]:
    """The values of `info_fields`. Sizes are those of the upright picture. Raises `MediaError`."""
    with value.open() as file:
        found: dict[str, Any] = {"bytes": file.seek(0, 2)}
    if isinstance(value.kind, Image):
        from dsio.features.media import image

        found["width"], found["height"] = image.upright_size(value)
    elif isinstance(value.kind, Audio):
        from dsio.features.media import audio_blocks

        found["sampling_rate"], found["channels"] = audio_blocks.rate_and_channels(value)
        found["duration"] = min(audio_blocks.seconds(value), audio_blocks.seconds_left(value))
    elif isinstance(value.kind, Video):
        from dsio.features.media import video

        found |= video.media_info(value)
    return found
