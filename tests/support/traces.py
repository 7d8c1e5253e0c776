"""Searching every file of a dataset for what a delete should have removed."""

import pyarrow as pa
import pyarrow.parquet as pq


def _content(path):
    """Return the file's bytes, followed by whatever it holds in compressed form."""
    data = path.read_bytes()
    if path.name.endswith(".zst"):
        return data + pa.input_stream(pa.py_buffer(data), compression="zstd").read()
    if data[:4] == data[-4:] == b"PAR1" and len(data) > 8:
        columns = pq.read_table(pa.BufferReader(data)).columns
        buffers = (buffer for column in columns for chunk in column.chunks for buffer in chunk.buffers())
        return data + b"".join(buffer.to_pybytes() for buffer in buffers if buffer)
    return data


def holders(folder, *needles):
    """Return the names of the files under the folder that hold any of these texts or bytes, or are named so."""
    needles = [needle.encode() if isinstance(needle, str) else needle for needle in needles]
    files = {str(path.relative_to(folder)): path for path in sorted(folder.rglob("*")) if path.is_file()}
    contents = ((name, name.encode() + _content(path)) for name, path in files.items())
    return [name for name, content in contents if any(needle in content for needle in needles)]
