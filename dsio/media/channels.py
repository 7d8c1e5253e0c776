"""Handles audio channel layouts in FFmpeg's notation: "5.1(side)", or "6 channels" if no speakers are named."""

from typing import Any

_WAV_ORDER = "FL FR FC LFE BL BR FLC FRC BC SL SR TC TFL TFC TFR TBL TBC TBR".split()  # noqa: SIM905


def unnamed(count: int) -> str:
    """Return the layout for this many channels when the file names no speakers."""
    return {1: "mono", 2: "stereo"}.get(count, f"{count} channels")


def names_speakers(layout: str) -> bool:
    return not layout.endswith(" channels")


def count_of(layout: str) -> int:
    import av

    return av.AudioLayout(layout).nb_channels


def in_wav_order(frame_layout: Any) -> tuple[str, list[int] | None]:
    """Return a frame's layout in WAV channel order, and the channel indices that produce that order.

    The indices are None if the channels are already in order. QuickTime and CAF may store them in any order.
    """
    import av

    speakers = [channel.name for channel in frame_layout.channels]
    if len(speakers) <= 2 or len(set(speakers).intersection(_WAV_ORDER)) < len(speakers):
        return unnamed(len(speakers)), None
    ordered = sorted(speakers, key=_WAV_ORDER.index)
    order = None if ordered == speakers else [speakers.index(speaker) for speaker in ordered]
    return av.AudioLayout("+".join(ordered)).name, order
