"""Recognizes the pictures and sounds to which dsio 0.1 gave other bytes, so that their hashes match no stored copy."""

import io
from dataclasses import replace

from dsio.media import audio_blocks, channels
from dsio.media.encoded import StoredMedia
from dsio.media.image import open_image
from dsio.media.transcode.audio import stored_as
from dsio.media.transcode.settings import RATES, TranscodeSettings

_DEEP_SUBTYPES = ("PCM_24", "PCM_32", "FLOAT", "DOUBLE")  # dsio 0.1 stored all others with 16 bits.


def image_differs(value: StoredMedia, settings: TranscodeSettings, new: bytes | None) -> bool:
    """Return whether dsio 0.1 stored other bytes for a picture. `new` is its transcoded file, or None if it is kept."""
    image = open_image(value, io.BytesIO(value.read()))
    if new is None:  # A JPEG with a preview or a gain map used to be encoded again.
        return image.format == "MPO"
    if getattr(image, "is_animated", False):
        return getattr(open_image(value, io.BytesIO(new)), "is_animated", False)
    return settings.format == "png" and image.mode.startswith(("I", "F")) and image.mode != "I;16"


def audio_differs(value: StoredMedia, settings: TranscodeSettings, new: bytes | None) -> bool:
    """Return whether dsio 0.1 stored other bytes for a sound, apart from one that is turned down."""
    if new is None:
        return False
    source, (format, subtype) = audio_blocks.audio_format(value), stored_as(value)
    is_lossless = settings.format not in RATES
    if channels.count_of(source.layout) > 2:
        is_without_speakers = settings.mono or (is_lossless and not channels.names_speakers(source.layout))
        if not (format in ("wav", "flac") and is_without_speakers):
            return True
    if is_lossless and source.has_over_16_bits and subtype not in _DEEP_SUBTYPES:
        return True
    return settings.format == "wav" and stored_as(replace(value, data=new, path=None))[1] == "FLOAT"
