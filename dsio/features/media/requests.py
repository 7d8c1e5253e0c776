"""What `--image`, `--audio` and `--video` ask for."""

from dataclasses import dataclass
from typing import Any

from dsio.errors import OptionError

_FORMATS = {"image": ("jpeg", "png", "webp"), "audio": ("flac", "wav", "opus", "mp3"), "video": ("h264",)}
_SETTINGS = {
    "image": {"quality": (1, 100), "max_side": (1, 2**16)},
    "audio": {"rate": (1000, 384_000), "bitrate": (6000, 512_000), "mono": (1, 1)},
    "video": {"crf": (0, 51), "max_side": (2, 2**14)},
}
RATES = {
    "opus": (48000, 24000, 16000, 12000, 8000),
    "mp3": (48000, 44100, 32000, 24000, 22050, 16000, 12000, 11025, 8000),
}


@dataclass(frozen=True)
class Request:
    """A format, and the settings that were given."""

    format: str
    quality: int = 90
    max_side: int | None = None
    rate: int | None = None
    bitrate: int | None = None
    mono: int = 0
    crf: int = 23

    @staticmethod
    def parse(kind: str, given: Any) -> "Request":
        """From text such as `jpeg,quality=90`. `kind` is the flag's name."""
        format, *parts = (part.strip() for part in str(given).lower().split(","))
        format = "jpeg" if format == "jpg" else format
        if format not in _FORMATS[kind]:
            raise OptionError(f"--{kind} starts with {' or '.join(_FORMATS[kind])}, not {format!r}")
        settings = {}
        for name, equals, text in (part.partition("=") for part in parts):
            name = name.replace("-", "_")
            if name not in _SETTINGS[kind]:
                raise OptionError(f"--{kind} has no setting {name!r}, only {' and '.join(_SETTINGS[kind])}")
            low, high = _SETTINGS[kind][name]
            text = f"{text[:-1]}000" if text.endswith("k") else text
            settings[name] = int(text) if text.isdecimal() else int(name == "mono" and not equals) or -1
            if not low <= settings[name] <= high:
                wanted = "no value" if name == "mono" else f"a number from {low} to {high}"
                raise OptionError(f"{name} in --{kind} takes {wanted}, not {text!r}")
        if "rate" in settings and settings["rate"] not in RATES.get(format, [settings["rate"]]):
            raise OptionError(f"{format} has only the rates {', '.join(map(str, RATES[format]))}")
        if ("quality" in settings and format == "png") or ("bitrate" in settings and format not in RATES):
            raise OptionError(f"{format} loses nothing, so it has no quality or bitrate")
        return Request(format, **settings)

    def fitted(self, width: int, height: int) -> tuple[int, int]:
        """The size within `max_side`. Nothing is enlarged."""
        scale = min(1, (self.max_side or max(width, height)) / max(width, height))
        return max(1, round(width * scale)), max(1, round(height * scale))
