"""Builds batches from a tar's samples and the bytes of their members."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio import limits
from dsio.batch import BATCH_BYTES, Batch, Fault, Faults, Origin
from dsio.errors import TypeMismatch
from dsio.schema import columnar, types
from dsio.schema.columnar import Ints, byte_ranges
from dsio.schema.merge import check_column_count
from dsio.sizes import format_bytes
from dsio.sources.archives.compression import unpack
from dsio.sources.columns import ColumnBuilder
from dsio.sources.parsing import binary_formats, parsed_size
from dsio.sources.parsing.fields import extension_of, packing_of, read_field
from dsio.sources.tar.headers import Bytes, Kind
from dsio.sources.tar.samples import Samples

_LARGE_JSON = 2**16
KEY, URL = "__key__", "__url__"


def _stored_name(column: str) -> str:
    """Return the column name, with a dot prepended if it would collide with `__key__` or `__url__`."""
    return f".{column}" if column in (KEY, URL) else column


def member_faults(samples: Samples) -> Faults:
    """Return a fault for each sample with a member that is too large, sparse or a broken link."""
    members, faults = samples.members, {}
    too_large = np.bincount(samples.sample, members.sizes, len(samples))[samples.sample] > limits.SAMPLE_BYTES
    for row in np.flatnonzero((members.kinds != Kind.FILE) | (members.sizes > limits.VALUE_BYTES) | too_large):
        if members.kinds[row] == Kind.FILE:
            cause, reason = "too large", f"it has {members.sizes[row]:,} bytes; the limit is 2 GB, and 4 GB a sample"
        elif members.kinds[row] == Kind.SPARSE:
            cause, reason = "sparse member", "it is a sparse file; make the tar without --sparse"
        else:
            cause, reason = "broken link", f"it is a link to {members.links[row]}, which is no file in this tar"
        faults[int(samples.sample[row])] = Fault(cause, reason, members.names[row].as_py())
    return faults


def to_batches(
    builder: ColumnBuilder, tars: pa.Array, samples: Samples, data: Bytes, starts: Ints, faults: Faults
) -> Iterator[Batch]:
    """Parse the members in `data` into batches. `tars` has each sample's URL, and `starts` each member's offset."""
    used = np.flatnonzero(np.bincount(samples.column)).tolist()
    wanted = {
        number: samples.columns[number] for number in used if builder.wants(_stored_name(samples.columns[number]))
    }
    check_column_count(len(wanted))
    readable = ~np.isin(samples.sample, list(faults)) if faults else True
    raw, member_of = {}, {}
    for number, name in wanted.items():
        if len(rows := np.flatnonzero((samples.column == number) & readable)):
            member = np.full(len(samples), -1)
            member[samples.sample[rows]] = rows
            absent = member < 0 if len(rows) < len(samples) else None
            raw[name] = byte_ranges(data, starts[member], starts[member] + samples.members.sizes[member], absent)
            member_of[name] = pa.array(member, mask=absent)

    def member_name(column: str, row: int) -> str:
        return str(samples.members.names[member_of[column][row].as_py()])

    origin = Origin(
        lambda row: (tars[row].as_py(), samples.keys[row].as_py()), partial(_rows_by_tar, tars), has_keys=True
    )
    for start, stop, contents in _decompressed_runs(raw, len(samples), faults, member_name):
        found = {row - start: fault for row, fault in faults.items() if start <= row < stop}
        keys = samples.keys[start:stop]
        columns = {
            name: builder.from_arrow(name, values, types.STRING, found)
            for name, values in ((KEY, keys), (URL, tars[start:stop]))
            if builder.wants(name)
        }
        for name, content in contents.items():
            paths = partial(samples.members.names.take, member_of[name][start:stop])
            own: Faults = {}
            stored = _stored_name(name)
            columns[stored] = read_field(builder, stored, content, partial(_decompressed_names, paths, name), own)
            for row, fault in own.items():
                found.setdefault(row, fault._replace(key=member_name(name, start + row)))
        yield builder.batch(columns, np.arange(start, stop), origin, found)


def _rows_by_tar(tars: pa.Array, ids: Ints) -> dict[str, int]:
    if tars[ids[0]] == tars[ids[-1]]:  # This is the usual case, because a tar's samples are consecutive.
        return {tars[ids[0]].as_py(): len(ids)}
    return columnar.value_counts(tars.take(ids))


def _decompressed_names(paths: Callable[[], pa.Array], column: str) -> pa.Array:
    packed = packing_of(column)
    return pc.utf8_slice_codeunits(paths(), 0, -len(packed) - 1) if packed else paths()


def _decompressed_runs(
    raw: dict[str, pa.Array], count: int, faults: Faults, member_name: Callable[[str, int], str]
) -> Iterator[tuple[int, int, dict[str, pa.Array]]]:
    """Decompress the members, and yield (start, stop, columns) for row ranges of bounded size. Add to `faults`."""
    compressed = [name for name in raw if packing_of(name) or extension_of(name) == "npz"]
    if not compressed:
        yield 0, count, raw
        return
    start, size = 0, 0
    values: dict[str, list[bytes | None]] = {name: [] for name in compressed}
    for row in range(count):
        sample, sample_size = _decompress_sample({name: raw[name][row] for name in compressed})
        if isinstance(sample, Fault):
            faults.setdefault(row, sample._replace(key=member_name(str(sample.key), row)))
            sample = {}
        size += sample_size
        for name in compressed:
            values[name].append(sample.pop(name, None))
        if size > 2 * BATCH_BYTES or row + 1 == count:
            run = {name: column[start : row + 1] for name, column in raw.items()}
            yield start, row + 1, run | {name: pa.array(values.pop(name), pa.binary()) for name in compressed}
            start, size, values = row + 1, 0, {name: [] for name in compressed}


def _decompress_sample(members: dict[str, pa.BinaryScalar]) -> tuple[dict[str, bytes] | Fault, int]:
    """Return a sample's decompressed members and their size, or on failure a fault whose `key` is the column."""
    contents, size, added = {}, 0, 0
    for name, member in members.items():
        if (data := member.as_py()) is None:
            continue
        try:
            contents[name] = unpack(data, packed) if (packed := packing_of(name)) else data
            own = binary_formats.npz_size(contents[name]) if extension_of(name) == "npz" else len(contents[name])
        except TypeMismatch as error:
            return Fault("cannot be unpacked", str(error), name), 0
        parsed = parsed_size.json_weight(contents[name]) if extension_of(name) == "json" and own > _LARGE_JSON else 0
        size, added = size + own, added + max(own, parsed) - len(data)
        if added > limits.UNPACKED_SAMPLE_BYTES:
            limit = format_bytes(limits.UNPACKED_SAMPLE_BYTES)
            reason = f"unpacking and parsing add more than {limit} to its sample, which is the limit"
            return Fault("too large", reason, name), 0
    return contents, size
