"""Declares the options that transcode, probe and check media."""

from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict

from dsio.media.transcode.settings import TranscodeSettings
from dsio.options.declaration import OptionGroup, Trait, option
from dsio.options.parsers import SWITCH, Parser


def _transcoding(kind: str, help: str) -> Any:
    parser = Parser(partial(TranscodeSettings.parse, kind), to_recipe=TranscodeSettings.as_text)
    return option(parser, "FORMAT,…", help, step="dsio.steps.transcode:Transcode")


@dataclass(frozen=True, kw_only=True)
class MediaOptions(OptionGroup):
    topic = "Processing media"
    traits = Trait.INHERITED | Trait.SET_BY_SAVE

    image: TranscodeSettings | None = _transcoding(
        "image", "Transcode images to jpeg, png or webp. The settings are quality=90, max_side=N and first_frame."
    )
    audio: TranscodeSettings | None = _transcoding(
        "audio",
        "Transcode audio to flac, wav, opus or mp3. The settings are rate=N, bitrate=N, mono, stereo and first_stream.",
    )
    video: TranscodeSettings | None = _transcoding(
        "video", "Transcode video to h264. The settings are crf=23, max_side=N, mono, stereo and first_stream."
    )
    probe: bool = option(
        SWITCH,
        None,
        "Add a column COLUMN_info for each media column, with sizes, durations and rates.",
        step="dsio.steps.probe:Probe",
    )
    check_media: bool = option(
        SWITCH, None, "Decode every media file, and reject the samples that fail.", Trait.INHERITED
    )


class TranscodeArguments(TypedDict, total=False):
    """Declares the keyword arguments for transcoding, which `update` takes too."""

    image: str | None
    audio: str | None
    video: str | None


class MediaArguments(TranscodeArguments, total=False):
    probe: bool | None
    check_media: bool | None
