"""One value as what the page shows for it: pictures, a player with a waveform, or text."""

import base64
import io
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
import PIL.Image
import soundfile

from dsio.errors import DsioError
from dsio.features import types
from dsio.features.media import audio, audio_blocks, image
from dsio.features.media.audio_blocks import Block
from dsio.features.media.encoded import StoredMedia
from dsio.features.media.video_reader import VideoReader
from dsio.features.summary import summarise
from dsio.features.types import Audio, Feature, File, Image, List, Video
from dsio.storage import Storage, urls

Item = dict[str, Any]

_THUMBNAIL = 160
_FRAMES = 3
_AUDIO_SECONDS, _AUDIO_RATE = 10, 24_000
_WAVE_BARS = 100
_MOST_ITEMS = 4
_MOST_CHARACTERS = 400


def _data_url(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _thumbnail(picture: PIL.Image.Image) -> str:
    if picture.mode.startswith(("I", "F")):  # stretch depth maps and the like, which would be all black or white
        values = np.nan_to_num(np.asarray(picture, np.float64), posinf=0, neginf=0)
        picture = PIL.Image.fromarray((255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8))
    picture = picture.convert("RGBA")
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
    file = io.BytesIO()
    picture.save(file, "WEBP", quality=80)
    return _data_url("image/webp", file)


def _picture(value: StoredMedia) -> Item:
    picture = image.decode(value)
    return {"pictures": [_thumbnail(picture)], "caption": f"{picture.width}×{picture.height} {picture.mode}"}  # noqa: RUF001


def _opening(value: StoredMedia) -> Iterator[Block]:
    """The first seconds of a sound. The rest is never decoded."""
    left: float = _AUDIO_SECONDS
    with closing(audio_blocks.blocks(value)) as blocks:
        for samples, rate in blocks:
            yield Block(samples[: round(left * rate)], rate)
            left -= len(samples) / rate
            if left <= 0:
                return


def _sound(value: StoredMedia) -> Item:
    samples = audio.concatenate(_opening(value), Audio(_AUDIO_RATE, mono=True)).samples[:, 0]
    peaks = np.array([np.abs(part).max(initial=0) for part in np.array_split(np.nan_to_num(samples), _WAVE_BARS)])
    file = io.BytesIO()
    soundfile.write(file, samples.clip(-1, 1), _AUDIO_RATE, format="MP3")
    seconds = len(samples) / _AUDIO_RATE
    if seconds > _AUDIO_SECONDS - 0.01:
        seconds = max(seconds, audio_blocks.seconds(value))
    return {
        "sound": _data_url("audio/mpeg", file),
        "wave": (1 + 39 * peaks / (peaks.max() or 1)).round(1).tolist(),
        "caption": f"{seconds:.1f} s" + (f", showing the first {_AUDIO_SECONDS}" if seconds > _AUDIO_SECONDS else ""),
    }


def _video(value: StoredMedia) -> Item:
    with VideoReader(value) as reader:
        about = reader.get_metadata()["video"]
        times = np.arange(_FRAMES) * about["duration"][0] / _FRAMES
        frames = [frame["data"] for seconds in times if (frame := next(reader.seek(seconds), None))]
    pictures = [
        _thumbnail(PIL.Image.fromarray(frame[0] if len(frame) == 1 else frame.transpose(1, 2, 0))) for frame in frames
    ]
    return {"pictures": pictures, "caption": f"{about['duration'][0]:.1f} s, {about['fps'][0]:.4g} fps"}


_SHOWN = {Image: _picture, Audio: _sound, Video: _video}


def cell(value: Any, feature: Feature, storage: Storage) -> list[Item]:
    if value is not None and types.holds(feature, File):
        if isinstance(feature, List):
            more = [{"text": f"… {len(value)} items"}] * (len(value) > _MOST_ITEMS)
            return [item for inner in value[:_MOST_ITEMS] for item in cell(inner, feature.feature, storage)] + more
        if isinstance(feature, dict):
            return [
                item | {"name": name} for name, inner in value.items() for item in cell(inner, feature[name], storage)
            ]
        if isinstance(feature, Image | Audio | Video):
            try:
                shown = _SHOWN[type(feature)](StoredMedia(feature, value["bytes"], value["path"], storage))
            except (DsioError, ValueError, OSError) as error:
                return [{"error": str(error)}]
            return [shown | {"file": urls.base_name(value["path"] or "")}]
    text = summarise(value, feature)
    return [{"text": text[:_MOST_CHARACTERS] + "…" * (len(text) > _MOST_CHARACTERS), "is_null": value is None}]
