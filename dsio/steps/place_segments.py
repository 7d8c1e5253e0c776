"""What the step that places media does about segments: see that each lies in its file, and cut it where asked."""

from contextlib import suppress

import numpy as np
import pyarrow as pa

from dsio.errors import MediaError, OptionError, TypeMismatch
from dsio.features import columnar
from dsio.features.columnar import Ints
from dsio.features.media import codecs, segments
from dsio.features.media.encoded import StoredMedia
from dsio.features.types import Audio, File, Video
from dsio.sources.batch import Fault, Faults
from dsio.storage import Storage, urls
from dsio.storage.parallel import in_threads

CUT_BYTES_A_SECOND = 200_000  # about what a segment weighs once it is cut
_MOST_DURATIONS = 10_000
_MOST_SECONDS_PAST_THE_END = 0.25  # tables round their times, and a codec pads or trims a little


def split_column(column: pa.Array, kind: File) -> tuple[pa.Array, pa.Array | None]:
    """The column of whole files, and the ends of the paths. None where no value is a segment."""
    if not isinstance(kind, Audio | Video):
        return column, None
    data, paths = column.flatten()
    files, ends = segments.split_all(paths)
    return (column, None) if ends is None else (columnar.make_media(data, files), ends)


class Segments:
    """Checks and cuts the segments of one unit. With `checks_ends`, a file must hold all of each segment."""

    def __init__(self, files: Storage, checks_ends: bool) -> None:
        self._files, self._checks_ends = files, checks_ends
        self._durations: dict[str, float] = {}

    def _duration(self, value: StoredMedia) -> float:
        """Infinite where it cannot be told; `--check-media` is for that."""
        with suppress(MediaError, TypeMismatch):
            return codecs.seconds(value)
        return np.inf

    def check(self, kind: File, whole: pa.Array, ends: pa.Array, rows: Ints, faults: Faults) -> Ints:
        """A segment that starts after its file's end is bad. Returns the seconds that each lasts."""
        starts, stops = segments.bounds(ends)
        wanted = ~np.isnan(starts) & ~np.isin(rows, list(faults))
        data, paths = whole.filter(wanted).flatten()
        durations = np.full(len(whole), np.inf)
        if data.null_count < len(data):
            values = (
                StoredMedia(kind, *it, self._files) for it in zip(data.to_pylist(), paths.to_pylist(), strict=True)
            )
            durations[wanted] = list(map(self._duration, values))
        else:
            distinct = paths.dictionary_encode()
            names = distinct.dictionary.to_pylist()
            if len(self._durations) > _MOST_DURATIONS:
                self._durations.clear()
            new = [name for name in names if name not in self._durations]
            found = in_threads(self._duration, (StoredMedia(kind, None, name, self._files) for name in new))
            self._durations.update(zip(new, found, strict=True))
            durations[wanted] = np.array([self._durations[name] for name in names])[columnar.to_numpy(distinct.indices)]
        starts_late = starts >= durations
        ends_late = self._checks_ends & (stops > durations + _MOST_SECONDS_PAST_THE_END)
        for place in np.flatnonzero(wanted & (starts_late | ends_late)).tolist():
            name = urls.base_name(whole[place]["path"].as_py())
            event = f"starts at {starts[place]:g}" if starts_late[place] else f"ends at {stops[place]:g}"
            reason = f"it {event} s, and {name} ends at {durations[place]:g} s"
            faults.setdefault(int(rows[place]), Fault("invalid segment", reason))
        seconds: Ints = np.nan_to_num(np.fmin(stops, durations) - starts, posinf=0)
        return seconds

    def cut(self, name: str, column: pa.Array, kind: File, rows: Ints, faults: Faults) -> pa.Array:
        """The column with each segment as a file of its own."""
        if isinstance(kind, Video):
            raise OptionError(
                f"column {name!r} holds segments of video, which cannot be cut without loss. "
                "Give --video h264 to encode them anew, or --media copy to store each file once"
            )
        from dsio.features.media import audio

        def cut(value: StoredMedia) -> StoredMedia | Fault:
            try:
                return audio.extract_segment(value) if value.segment else value
            except (MediaError, TypeMismatch) as error:
                return Fault("cannot be decoded", str(error))

        data, paths = (field.to_pylist() for field in column.flatten())
        values = [StoredMedia(kind, *it, self._files) for it in zip(data, paths, strict=True)]
        for place, result in enumerate(in_threads(cut, values, 4)):
            if isinstance(result, Fault):
                faults.setdefault(int(rows[place]), result)
            data[place], paths[place] = (None, None) if isinstance(result, Fault) else (result.data, result.path)
        return columnar.make_media(pa.array(data, pa.binary()), pa.array(paths, pa.string()))
