"""Passes a media value to the transcoder of its kind. Each transcoder's libraries are imported on first use."""

from collections.abc import Callable

from dsio.media.encoded import StoredMedia
from dsio.media.transcode.settings import TranscodeSettings
from dsio.schema.types import Audio, Image


def matches_settings(recording: StoredMedia, settings: TranscodeSettings, is_mask: bool) -> bool:
    """Return whether `transcode` would leave this audio or video as it is."""
    from dsio.media.transcode import audio, video

    if isinstance(recording.kind, Audio):
        return audio.matches_settings(recording, settings)
    return video.matches_settings(recording, settings, is_mask)


def transcode(
    value: StoredMedia, settings: TranscodeSettings, warn: Callable[[str, str], None], is_mask: bool, jpeg_filter: str
) -> tuple[bytes, str] | None:
    """Re-encode a media file. Return its bytes and extension, or None if it already meets the settings."""
    if isinstance(value.kind, Image):
        from dsio.media.transcode import image

        return image.transcode(value, settings, is_mask, jpeg_filter)
    if isinstance(value.kind, Audio):
        from dsio.media.transcode import audio

        return audio.transcode(value, settings, warn)
    from dsio.media.transcode import video

    return video.transcode(value, settings, warn, is_mask)


def differs_from_first_release(value: StoredMedia, settings: TranscodeSettings, file: tuple[bytes, str] | None) -> bool:
    """Return whether dsio 0.1 stored other bytes for this media. `file` is what `transcode` has returned for it."""
    from dsio.media.transcode import first_release

    new = file[0] if file else None
    if isinstance(value.kind, Image):
        return first_release.image_differs(value, settings, new)
    return isinstance(value.kind, Audio) and first_release.audio_differs(value, settings, new)
