"""Parses the values of `--image`, `--audio` and `--video`."""

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from dsio.errors import OptionError

_FORMATS = {"image": ("jpeg", "png", "webp"), "audio": ("flac", "wav", "opus", "mp3"), "video": ("h264",)}
_SWITCH = (1, 1)  # the range of a setting that takes no value
_STREAM_SETTINGS = {"mono": _SWITCH, "stereo": _SWITCH, "first_stream": _SWITCH}
_SETTINGS: dict[str, dict[str, tuple[float, float]]] = {
    "image": {"quality": (1, 100), "max_side": (1, 2**16), "first_frame": _SWITCH, "keep_coordinates": _SWITCH},
    "audio": {"rate": (1000, 384_000), "bitrate": (6000, 512_000), **_STREAM_SETTINGS},
    "video": {
        "crf": (0, 51),
        "max_side": (2, 2**14),
        "fps": (0.001, 1000),
        "keyframes": (1, 2**20),
        "keep_coordinates": _SWITCH,
        **_STREAM_SETTINGS,
    },
}
_NEWER_SWITCHES = ("stereo", "first_frame", "first_stream", "keep_coordinates")
_NEWER_SETTINGS = (*_NEWER_SWITCHES, "fps", "keyframes")
_FRAME_RATE = re.compile(r"[0-9]{0,4}\.?[0-9]{1,4}|[0-9]{1,6}/[1-9][0-9]{0,3}")  # as in 10, 29.97 or 30000/1001
# A dataset keeps the filter with which it first shrank JPEGs, because `--dedupe` and `--holdout-by` hash the results.
LANCZOS, BICUBIC = "lanczos", "bicubic"  # for new datasets, and for those of dsio 0.1
TURNED_DOWN = "turned down"  # the topic of the warning about audio that would clip
UNLIKE_FIRST_RELEASE = "unlike 0.1: {}"  # the topic for an `Image` or an `Audio` to which dsio 0.1 gave other bytes
RATES = {
    "opus": (48000, 24000, 16000, 12000, 8000),
    "mp3": (48000, 44100, 32000, 24000, 22050, 16000, 12000, 11025, 8000),
}


@dataclass(frozen=True)
class TranscodeSettings:
    """Describes the format to transcode to, and its settings. On/off settings, such as `mono`, are 0 or 1."""

    format: str
    quality: int = 90
    max_side: int | None = None
    rate: int | None = None
    bitrate: int | None = None
    mono: int = 0
    crf: int = 23
    stereo: int = 0
    first_frame: int = 0
    first_stream: int = 0
    keep_coordinates: int = 0
    fps: Fraction | None = None
    keyframes: int | None = None

    @property
    def channels(self) -> int | None:
        """Returns the number of channels to mix audio to, or None to keep the channels."""
        return 1 if self.mono else 2 if self.stereo else None

    def fingerprint(self) -> dict[str, Any]:
        """Return the settings to hash into a job's id. Newer ones are omitted when unset, to keep dsio 0.1's ids."""
        settings = vars(self) | {"fps": self.fps and str(self.fps)}
        return {name: value for name, value in settings.items() if value or name not in _NEWER_SETTINGS}

    @staticmethod
    def parse(kind: str, given: Any) -> "TranscodeSettings":
        """Parse text such as `jpeg,quality=90`. `kind` is "image", "audio" or "video"."""
        format, *parts = (part.strip() for part in str(given).lower().split(","))
        format = "jpeg" if format == "jpg" else format
        if format not in _FORMATS[kind]:
            raise OptionError(f"--{kind} starts with {' or '.join(_FORMATS[kind])}, not {format!r}")
        settings: dict[str, Any] = {}
        for name, equals, text in (part.partition("=") for part in parts):
            name = name.replace("-", "_")
            if name not in _SETTINGS[kind]:
                raise OptionError(f"--{kind} has no setting {name!r}, only {', '.join(_SETTINGS[kind])}")
            low, high = _SETTINGS[kind][name]
            is_switch = (low, high) == _SWITCH
            text = f"{text[:-1]}000" if text.endswith("k") else text
            if name == "fps":
                settings[name] = Fraction(text) if _FRAME_RATE.fullmatch(text) else -1
            else:
                settings[name] = int(text) if text.isdecimal() else int(is_switch and not equals) or -1
            if not low <= float(settings[name]) <= high:
                wanted = "no value" if is_switch else f"a number from {low} to {high}"
                raise OptionError(f"{name} in --{kind} takes {wanted}, not {text!r}")
        if "mono" in settings and "stereo" in settings:
            raise OptionError(f"--{kind} takes mono or stereo, not both")
        if "rate" in settings and settings["rate"] not in RATES.get(format, [settings["rate"]]):
            raise OptionError(f"{format} has only the rates {', '.join(map(str, RATES[format]))}")
        if ("quality" in settings and format == "png") or ("bitrate" in settings and format not in RATES):
            raise OptionError(f"{format} loses nothing, so it has no quality or bitrate")
        return TranscodeSettings(format, **settings)

    def fitted(self, width: int, height: int) -> tuple[int, int]:
        """Return this size scaled down to fit `max_side`. Nothing is enlarged."""
        scale = min(1, (self.max_side or max(width, height)) / max(width, height))
        return max(1, round(width * scale)), max(1, round(height * scale))

    def as_text(self) -> str:
        """Return the shortest text that `parse` reads as these settings."""
        defaults = vars(TranscodeSettings(self.format))
        given = {name: value for name, value in vars(self).items() if value != defaults[name]}
        switches = ("mono", *_NEWER_SWITCHES)
        return ",".join([self.format, *(name if name in switches else f"{name}={given[name]}" for name in given)])
