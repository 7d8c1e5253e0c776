"""Groups a tar's members into samples."""

import posixpath
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio.media.kinds import KINDS
from dsio.schema.columnar import Ints, Mask, byte_ranges, raw_bytes, to_mask, to_numpy
from dsio.sources.parsing.fields import extension_of
from dsio.sources.tar.headers import Kind, Members

_README = r"(^|/)(README|LICEN[CS]E)[^/]*$"
_JUNK = r"(^|/)((__MACOSX|\.git|\.ipynb_checkpoints)/|(Thumbs\.db|desktop\.ini|[Rr]eadme\.(md|txt))$)"
_JUNK_HINTS = (b"__MACOSX/", b".git/", b"_checkpoints/", b"Thumbs.", b"desktop.", b"eadme.")  # a fast pre-check
_MAX_LINK_DEPTH = 40


@dataclass(frozen=True)
class Samples:
    """Assigns each member to a sample and a column."""

    members: Members  # the members that belong to a sample
    sample: Ints  # each member's sample; samples are numbered in order of first appearance
    column: Ints  # each member's index in `columns`
    keys: pa.Array  # each sample's key
    columns: list[str]
    ignored_headers: Ints  # the header offsets of the members that belong to no sample
    repeated: str | None  # a name that occurs twice

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def are_contiguous(self) -> bool:
        """Returns whether each sample's members are adjacent."""
        return bool((self.sample[1:] >= self.sample[:-1]).all())

    def sorted(self) -> "Samples":
        return self._with_members(np.argsort(self.sample, kind="stable"))

    def _with_members(self, rows: Ints) -> "Samples":
        return replace(self, members=self.members.take(rows), sample=self.sample[rows], column=self.column[rows])

    def slice(self, start: int, stop: int) -> "Samples":
        """Return the samples from `start` to `stop`. Each sample's members must be adjacent."""
        part = self._with_members(np.arange(*np.searchsorted(self.sample, [start, stop])))
        return replace(part, sample=part.sample - start, keys=self.keys[start:stop])

    def filter(self, keep: Mask) -> "Samples":
        part = self._with_members(np.flatnonzero(keep[self.sample]))
        return replace(part, sample=(np.cumsum(keep) - 1)[part.sample], keys=self.keys.filter(keep))


def _key_ends(names: pa.Array, last_dot: bool) -> tuple[Ints, Mask]:
    """Return where each key ends in the names' buffer, and which names have both a key and an extension."""
    data, offsets = raw_bytes(names)
    starts, stops = offsets[:-1], offsets[1:]
    slashes = np.append(-1, np.flatnonzero(data == ord("/")))
    bases = np.maximum(starts, slashes[np.searchsorted(slashes, stops) - 1] + 1) if len(slashes) > 1 else starts
    dots = np.append(np.flatnonzero(data == ord(".")), len(data))
    first = (
        dots[:-1]
        if len(dots) == len(names) + 1 and ((bases <= dots[:-1]) & (dots[:-1] < stops)).all()
        else dots[np.searchsorted(dots, bases)]
    )
    ends = dots[np.searchsorted(dots, stops) - 1] if last_dot else first
    return ends, (bases < first) & (first < stops) & (ends + 1 < stops)


def _factorize(values: pa.Array) -> tuple[Ints, pa.Array]:
    encoded = pc.dictionary_encode(values)
    return to_numpy(encoded.indices).astype(np.int64), encoded.dictionary


def group(members: Members, key_at: str | None, tar_numbers: Ints | None = None) -> Samples:
    """Group members into samples by key. If they come from several tars, `tar_numbers` gives each member's tar."""
    data, offsets = raw_bytes(members.names)
    ends, is_sample = _key_ends(members.names, key_at == "last-dot")
    is_sample &= (members.kinds != Kind.FOLDER) & (members.kinds != Kind.OTHER)
    text = data.tobytes()
    if any(hint in text for hint in _JUNK_HINTS):
        is_sample &= ~to_mask(pc.match_substring_regex(members.names, _JUNK))
    ends = np.where(is_sample, ends, offsets[:-1])
    keys = byte_ranges(data, offsets[:-1], ends).view(pa.string())
    suffixes = byte_ranges(data, np.where(is_sample, ends + 1, offsets[1:]), offsets[1:]).view(pa.string())
    if b"README" in text or b"LICEN" in text:  # Ignore READMEs and licenses, but keep LICENSE_PLATE_7.jpg and .txt.
        is_media = is_sample & np.array([extension_of(suffix.lower()) in KINDS for suffix in suffixes.to_pylist()])
        is_readme = to_mask(pc.match_substring_regex(members.names, _README))
        is_sample &= ~is_readme | to_mask(pc.is_in(keys, keys.filter(is_media)))
    ignored = members.headers[~is_sample & (members.kinds != Kind.FOLDER)]
    if not is_sample.all():
        members = members.take(np.flatnonzero(is_sample))
        keys, suffixes = keys.filter(is_sample), suffixes.filter(is_sample)
    spelling, spellings = _factorize(suffixes)
    column_of_spelling, columns = _factorize(pc.utf8_lower(spellings))
    sample, distinct_keys = _factorize(keys)
    if tar_numbers is not None:
        sample, pairs = _factorize(pa.array(tar_numbers[is_sample] * len(distinct_keys) + sample))
        distinct_keys = distinct_keys.take(to_numpy(pairs) % max(1, len(distinct_keys)))
    samples = Samples(members, sample, column_of_spelling[spelling], distinct_keys, columns.to_pylist(), ignored, None)
    cells = np.sort(sample * len(columns) + samples.column, kind="stable")
    return _split_repeats(samples) if (cells[1:] == cells[:-1]).any() else samples


def _split_repeats(samples: Samples) -> Samples:
    """Start a new sample wherever a name is repeated."""
    current: dict[int, tuple[int, set[int]]] = {}
    key_of_sample: list[int] = []
    numbers, repeated = [], None
    for row, (key, column) in enumerate(zip(samples.sample.tolist(), samples.column.tolist(), strict=True)):
        if key not in current or column in current[key][1]:
            if key in current:
                repeated = repeated or samples.members.names[row].as_py()
            current[key] = len(key_of_sample), set()
            key_of_sample.append(key)
        current[key][1].add(column)
        numbers.append(current[key][0])
    return replace(samples, sample=np.array(numbers), keys=samples.keys.take(key_of_sample), repeated=repeated)


def follow_links(members: Members) -> Members:
    """Point each link member at the offset and size of its target's data. A broken link stays a link."""
    if members.links.null_count == len(members):
        return members
    names, targets = [*map(posixpath.normpath, members.names.to_pylist())], members.links.to_pylist()
    anywhere = {name: row for row, name in enumerate(names)}
    earlier: dict[str, int] = {}
    target_rows = np.arange(len(members))
    for row, (name, target) in enumerate(zip(names, targets, strict=True)):
        if target is not None:
            target_rows[row] = (earlier if members.kinds[row] == Kind.HARD_LINK else anywhere).get(target, row)
        earlier[name] = row
    final = target_rows
    for _ in range(_MAX_LINK_DEPTH):
        final = target_rows[final]
    return replace(members, kinds=members.kinds[final], starts=members.starts[final], sizes=members.sizes[final])
