"""Decoding sound a block at a time: with libsndfile where that gives all of it, and otherwise with FFmpeg."""

import io
import itertools
import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

import soundfile

from dsio.errors import EmptySegmentError, MediaError
from dsio.features.arrays import Numbers
from dsio.features.media import channels, framing
from dsio.features.media.containers import decoding, open_container, sound_streams
from dsio.features.media.encoded import StoredMedia
from dsio.features.media.segments import Segment

_BLOCK_SAMPLES = 2**20
_LEAD_SECONDS = 0.5
_UNKNOWN_LENGTH = 2**62
_MOST_MP3_PADDING = 2304  # samples, at both ends together
_NAME_SPEAKERS = ("WAVEX", "RF64", "W64", "FLAC")  # of the formats that libsndfile decodes here


class Block(NamedTuple):
    """Samples as (frames, channels), with the channels in WAV's order."""

    samples: Numbers
    rate: int


def _parts(value: StoredMedia) -> Iterator[BinaryIO]:
    with value.open() as file:
        parts = framing.joined_parts(file)
        for part in parts:
            yield file if len(parts) == 1 else io.BytesIO(framing.read_at(file, part.start, len(part)))


def _with_libsndfile(file: BinaryIO) -> Any:
    """Open the file with libsndfile, or return None where that would fail or be wrong.

    It guesses an MP3's length, fails at the end of an unfinished Ogg, and keeps a format's own order of channels.
    """
    if framing.is_mpeg_audio(file) or framing.is_unfinished_ogg(file):
        return None
    file.seek(0)
    with suppress(soundfile.SoundFileError):
        sound = soundfile.SoundFile(file)
        has_own_order = sound.format in ("OGG", "CAF", "AIFF") and sound.channels > 2
        if 0 < sound.frames < _UNKNOWN_LENGTH and not has_own_order and not sound.subtype.startswith("MPEG"):
            return sound
        if not sound.frames and sound.format != "OGG" and file.seek(0, io.SEEK_END) < 2**8:
            return sound  # it is empty indeed, and not written to a pipe
        sound.close()
    return None


def _libsndfile_blocks(sound: Any, count: float = math.inf) -> Iterator[Block]:
    """At most `count` frames, from where it stands."""
    dtype = "float64" if sound.subtype in ("DOUBLE", "PCM_32") else "float32"
    frames = _BLOCK_SAMPLES // sound.channels
    with sound:
        while True:
            samples = sound.read(min(frames, count), dtype, always_2d=True)
            yield Block(samples, sound.samplerate)
            count -= len(samples)
            if len(samples) < frames:
                return


def _sound_stream(container: Any, track: int = 0) -> Any:
    streams = sound_streams(container)[track:]
    if not streams or not streams[0].codec_context:
        raise ValueError("it holds no sound that FFmpeg knows")
    return streams[0]


def _ffmpeg_frames(container: Any, packets: Iterable[Any] | None = None, track: int = 0) -> Iterator[Any]:
    import av

    has_frames = False
    for packet in packets or container.demux(_sound_stream(container, track)):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if container.format.name != "mp3":  # there, it is the tags between joined files
                raise
            continue
        has_frames |= bool(frames)
        yield from frames
    if not has_frames:
        raise ValueError("it holds no samples")


def _as_blocks(frames: Iterable[Any]) -> Iterator[Block]:
    import av

    to_floats: dict[tuple[str, str, int], Any] = {}  # joined files may differ in all three
    for frame in frames:
        form = frame.format.name, frame.layout.name, frame.rate
        if form not in to_floats:
            to_floats[form] = av.AudioResampler(format="flt"), channels.in_wav_order(frame.layout)[1]
        converter, order = to_floats[form]
        for floats in converter.resample(frame):
            samples = floats.to_ndarray().reshape(floats.samples, -1)
            yield Block(samples if order is None else samples[:, order], frame.rate)


@contextmanager
def _libsndfile_errors(value: StoredMedia) -> Iterator[None]:
    try:
        yield
    except soundfile.SoundFileError as error:
        raise MediaError(f"{value} cannot be decoded as sound: it is cut or damaged ({error})") from None


def _whole_blocks(value: StoredMedia, track: int) -> Iterator[Block]:
    for part in _parts(value):
        if not track and (sound := _with_libsndfile(part)) is not None:
            with _libsndfile_errors(value):
                yield from _libsndfile_blocks(sound)
        else:
            with decoding(value, "sound"), open_container(part) as container:
                yield from _as_blocks(_ffmpeg_frames(container, track=track))


def _within(pieces: Iterable[Block], segment: Segment, position: float) -> Iterator[Block]:
    """Of blocks that begin at `position` seconds."""
    for samples, rate in pieces:
        first = round(position * rate)
        stop = None if segment.end is None else round(segment.end * rate) - first
        if len(kept := samples[max(0, round(segment.start * rate) - first) : stop]):
            yield Block(kept, rate)
        if stop is not None and stop <= len(samples):
            return
        position = (first + len(samples)) / rate


def _stamped_by_place(packets: Iterable[Any], first: Any) -> Iterator[Any]:
    """For an MP3 of constant bitrate. After a seek by size, FFmpeg's own stamps may be a frame off."""
    frame_bytes = first.stream.codec_context.bit_rate * first.duration * first.time_base / 8
    for packet in packets:
        if packet.size:
            packet.pts = packet.dts = first.pts + round((packet.pos - first.pos) / frame_bytes) * first.duration
        yield packet


def _can_seek_by_size(file: BinaryIO, segment: Segment) -> bool:
    """Else FFmpeg reads an MP3's frames up to the place, undecoded. It needs that to trim the end of the file."""
    if segment.end is None or not framing.has_constant_bitrate(file):
        return False
    with open_container(file) as container:
        return bool(segment.end + _LEAD_SECONDS < (container.duration or 0) / 1e6)


def _ffmpeg_stretch(file: BinaryIO, segment: Segment, track: int) -> Iterator[Block]:
    """Decoding begins a little early, since a frame of most codecs needs those before it."""
    by_size = _can_seek_by_size(file, segment)
    with open_container(file, seeks_by_size=by_size) as container:
        stream = _sound_stream(container, track)
        packets = container.demux(stream)
        first_packet = next(packets)
        frames = _ffmpeg_frames(container, itertools.chain([first_packet], packets))
        first, position = next(frames), 0.0
        if segment.start > 2 * _LEAD_SECONDS and first.pts is not None:
            origin = first.pts
            container.seek(origin + int((segment.start - _LEAD_SECONDS) / stream.time_base), stream=stream)
            packets = container.demux(stream)
            frames = _ffmpeg_frames(container, _stamped_by_place(packets, first_packet) if by_size else packets)
            first = next(frames)
            position = float((first.pts - origin) * stream.time_base)
        yield from _within(_as_blocks(itertools.chain([first], frames)), segment, position)


def _stretch(value: StoredMedia, segment: Segment, track: int) -> Iterator[Block]:
    with value.open() as file:
        may_be_joined, sound = framing.may_be_joined(file), None if track else _with_libsndfile(file)
        if sound is None and not may_be_joined:
            with decoding(value, "sound"):
                yield from _ffmpeg_stretch(file, segment, track)
            return
        if sound is not None:
            with sound, _libsndfile_errors(value):
                first = round(segment.start * sound.samplerate)
                stop = math.inf if segment.end is None else round(segment.end * sound.samplerate)
                if stop <= sound.frames or not (may_be_joined and _is_joined(value)):
                    sound.seek(min(first, sound.frames))
                    yield from (it for it in _libsndfile_blocks(sound, stop - first) if len(it.samples))
                    return
    yield from _within(_whole_blocks(value, track), segment, 0)


def _is_joined(value: StoredMedia) -> bool:
    """That takes reading all of it."""
    with value.open() as file:
        return len(framing.joined_parts(file)) > 1


def blocks(value: StoredMedia, track: int = 0) -> Generator[Block, None, None]:
    """Yield at least one block. The rate and the number of channels may change where files were joined.

    `track` chooses among several sound streams, of which 0 is the one that a player plays.
    """
    if (segment := value.segment) is None:
        yield from _whole_blocks(value, track)
        return
    is_empty = True
    for block in _stretch(value, segment, track):
        is_empty = False
        yield block
    if is_empty:
        raise EmptySegmentError(f"{value} starts at {segment.start:g} s, after the end of its file")


def seconds(value: StoredMedia) -> float:
    """How long it lasts, by its headers or its packets. Nothing is decoded."""
    if segment := value.segment:
        return (seconds(value.whole()) if segment.end is None else segment.end) - segment.start
    total = 0.0
    for part in _parts(value):
        if (sound := _with_libsndfile(part)) is not None:
            with sound:
                total += sound.frames / sound.samplerate
        else:
            with decoding(value, "sound"), open_container(part) as container:
                stream = _sound_stream(container)
                ticks = sum(packet.duration or 0 for packet in container.demux(stream))
                length = float(ticks * stream.time_base) or (container.duration or 0) / 1e6
                if container.format.name == "mp3" and stream.start_time:  # a header tells the encoder's padding
                    length = min(length, max(length - _MOST_MP3_PADDING / stream.rate, container.duration / 1e6))
                total += length
    return total


def seconds_left(value: StoredMedia) -> float:
    """From the start of a segment to the end of its file."""
    return seconds(value.whole()) - value.segment.start if value.segment else math.inf


def rate_and_channels(value: StoredMedia) -> tuple[int, int]:
    """As they are decoded, at its start."""
    with value.open() as file:
        if (sound := _with_libsndfile(file)) is not None:
            with sound:
                return sound.samplerate, sound.channels
        with decoding(value, "sound"), open_container(file) as container:
            frame = next(_ffmpeg_frames(container))
            return frame.rate, frame.layout.nb_channels


def layout(value: StoredMedia, track: int = 0) -> str:
    """Return the layout of the decoded channels at the start of the sound."""
    with value.open() as file:
        if not track and (sound := _with_libsndfile(file)) is not None:
            with sound:
                if sound.channels <= 2 or sound.format not in _NAME_SPEAKERS:
                    return channels.unnamed(sound.channels)
        with decoding(value, "sound"), open_container(file) as container:
            return channels.in_wav_order(next(_ffmpeg_frames(container, track=track)).layout)[0]


def track_count(value: StoredMedia) -> int:
    """Return the number of sound streams in the file, such as a song's stems or a film's languages."""
    with value.open() as file:
        if (sound := _with_libsndfile(file)) is not None:
            with sound:
                if sound.format != "OGG":  # of libsndfile's formats, only Ogg holds several streams
                    return 1
        with decoding(value, "sound"), open_container(file) as container:
            return sum(1 for stream in sound_streams(container) if stream.codec_context and stream.rate)


def has_over_16_bits(value: StoredMedia) -> bool:
    """Tell whether the file stores its samples with more than 16 bits. A lossy codec has no such number."""
    with value.open() as file:
        if (sound := _with_libsndfile(file)) is not None:
            with sound:
                return bool(sound.subtype.endswith(("_20", "_24", "_32", "FLOAT", "DOUBLE")))
        with decoding(value, "sound"), open_container(file) as container:
            codec, samples = _sound_stream(container).codec_context.codec, next(_ffmpeg_frames(container)).format
            return bool(
                samples.bits > 16 and (not codec.lossy or codec.name == "wavpack" or not samples.name.startswith("flt"))
            )
