"""Parses columns of JSON documents, with Arrow's reader where that is sure to agree with `json.loads`."""

import json
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from dsio import limits
from dsio.errors import TypeMismatch
from dsio.schema import columnar, types
from dsio.schema.json_text import TOO_DEEP
from dsio.schema.merge import FLOAT_BITS
from dsio.schema.types import Columns, Feature, List, Value
from dsio.sources.parsing import parsed_size

_JSON_DTYPES = ("null", "bool", "int64", "float64", "string")
_WHITE_SPACE = " \t\r\n"


def check_depth(value: Any) -> Any:
    level = [value]
    for _ in range(limits.JSON_DEPTH + 1):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        if not containers:
            return value
        level = list(chain.from_iterable(containers))
    raise TypeMismatch(TOO_DEEP)


def parse_json(data: bytes) -> Any:
    parsed_size.check_json(data)
    try:
        value = json.loads(data)
    except RecursionError:
        raise TypeMismatch(TOO_DEEP) from None
    except ValueError as error:
        raise TypeMismatch(f"it is not valid JSON: {error}") from None
    return check_depth(value) if data.count(b"[") + data.count(b"{") > limits.JSON_DEPTH else value


def _is_plain(feature: Feature) -> bool:
    if isinstance(feature, dict):
        return all(map(_is_plain, feature.values()))
    if isinstance(feature, List):  # Arrow miscounts the nulls in a list that has nothing else
        return feature.length == -1 and feature.feature != types.NULL and _is_plain(feature.feature)
    return isinstance(feature, Value) and feature.dtype in _JSON_DTYPES


def _may_have_rounded_integer(column: pa.Array) -> bool:
    return bool(pa.types.is_floating(column.type) and (pc.max(pc.abs(column)).as_py() or 0) >= 2**FLOAT_BITS)


def read_objects(documents: pa.Array, fields: Columns) -> pa.Array | None:
    """Parse JSON objects into structs with Arrow. Return None if any might not match `fields` or `json.loads`."""
    if not fields or not _is_plain(fields):
        return None
    if (pc.max(pc.binary_length(documents)).as_py() or 0) > parsed_size.SURELY_SMALL:  # it may exceed the limits
        return None
    try:
        texts = pc.ascii_trim(documents.drop_null().cast(pa.string()), _WHITE_SPACE)
        # "}", a line break and "{" can meet only between documents. So if the count is right, each gave one row.
        if not pc.all(pc.and_(pc.starts_with(texts, "{"), pc.ends_with(texts, "}"))).as_py():
            return None
        lines = pc.binary_join(columnar.make_lists([len(texts)], texts), "\n")[0].as_buffer()
        table = pa.json.read_json(
            pa.BufferReader(lines),
            pa.json.ReadOptions(use_threads=False, block_size=lines.size + 1),
            pa.json.ParseOptions(
                types.arrow_schema(fields), newlines_in_values=True, unexpected_field_behavior="error"
            ),
        )
        structs = columnar.make_structs({name: columnar.one_array(table.column(name)) for name in fields})
        if len(structs) != len(texts):
            return None
        structs.validate(full=True)
        if any(_may_have_rounded_integer(leaf) for leaf, _, _ in columnar.leaves(structs, fields)):
            return None
    except pa.ArrowException:
        return None
    if documents.null_count:
        absent = columnar.to_mask(documents.is_null())
        return structs.take(pa.array(np.cumsum(~absent) - 1, mask=absent))
    return structs


def parse_each(documents: pa.Array, parse: Callable[[bytes], Any]) -> tuple[list[Any], dict[int, str]]:
    """Parse each document. Return the values, with None for a null or a failure, and the error messages by row."""
    values, failures = [], {}
    for row, data in enumerate(documents.to_pylist()):
        try:
            values.append(None if data is None else parse(data))
        except TypeMismatch as error:
            values.append(None)
            failures[row] = str(error)
    return values, failures
