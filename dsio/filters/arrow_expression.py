"""Translates a `pyarrow.compute.Expression` into a filter's syntax tree.

NOT PUBLIC IN PYARROW: an expression cannot be walked, so this file reads the form in which it is pickled. That is an
Arrow file whose schema metadata lists the nodes in prefix order. tests/filters/test_arrow_expression.py pins it.
"""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from dsio.filters import tree
from dsio.filters.tree import ARROW_SIGNS, Column, Comparison, Like, Literal, Membership, Node, Not, NullTest, Path

_JUNCTIONS = {"and_kleene": tree.And, "or_kleene": tree.Or}

# Field numbers in Arrow's Message.fbs and Schema.fbs.
_MESSAGE_HEADER = 2
_SCHEMA_METADATA = 2
_KEY = 0
_VALUE = 1


def serialized(expression: pc.Expression) -> pa.Buffer:
    """Serialise an expression completely. Its string form would abbreviate long lists."""
    _, (data,) = expression.__reduce__()
    return data


@dataclass
class _Part:
    """Represents a field, a literal or a call. `start` and `stop` are its range of entries in the pickled form."""

    start: int
    stop: int = 0
    function: str = ""
    arguments: list["_Part"] = field(default_factory=list)
    path: Path = ()
    value: pa.Scalar | None = None  # a literal, or a call's options


def translate(expression: pc.Expression) -> tree.Translation:
    """Convert a pyarrow expression to a syntax tree, so that it follows the same SQL rules as filter text."""
    return tree.Translation(expression, _Translator(expression).meaning())


class _Translator:
    def __init__(self, expression: pc.Expression) -> None:
        self._deserialize, (data,) = expression.__reduce__()
        file = pa.ipc.open_file(data)
        self._constants, self._entries = file.get_batch(0), list(_metadata(file.schema))

    def meaning(self) -> Node:
        return self._node(self._parse(0, len(self._entries))[0])

    def _parse(self, start: int, stop: int) -> list[_Part]:
        """Parse a range of the serialized entries into nodes. Return them in prefix order, so the root is first."""
        parts: list[_Part] = []
        open_calls = [_Part(start)]
        entries = enumerate(self._entries[start:stop], start)
        for index, (key, value) in entries:
            if key == "options":
                open_calls[-1].value = self._constants.column(int(value))[0]
                continue
            if key == "end":
                open_calls.pop().stop = index + 1
                continue
            part = _Part(index)
            parts.append(part)
            open_calls[-1].arguments.append(part)
            if key == "call":
                part.function = value
                open_calls.append(part)
            elif key == "literal":
                part.value = self._constants.column(int(value))[0]
            else:
                part.path = (value,) if key == "field_ref" else tuple(next(entries)[1][1] for _ in range(int(value)))
        return parts

    def _node(self, part: _Part) -> Node:
        if not part.function:
            return Column(part.path) if part.path else Literal(part.value)
        if part.function in _JUNCTIONS:
            return _JUNCTIONS[part.function](tuple(map(self._node, _flattened(part))))
        if part.function in ARROW_SIGNS:
            return Comparison(self._node(part.arguments[0]), ARROW_SIGNS[part.function], self._node(part.arguments[1]))
        options = part.value
        match part.function:
            case "invert":
                return Not(self._node(part.arguments[0]))
            case "is_valid":
                return NullTest(self._node(part.arguments[0]), negated=True)
            case "is_null" if options is None or not options["nan_is_null"].as_py():
                return NullTest(self._node(part.arguments[0]), negated=False)
            case "is_nan":
                return Comparison(self._node(part.arguments[0]), "=", Literal(math.nan))
            case "is_in" if options is not None:
                listed = options["value_set"].values
                values = listed if pa.types.is_temporal(listed.type) else listed.to_pylist()
                return Membership(self._node(part.arguments[0]), tuple(values), negated=False)
            case "match_like" if options is not None and not options["ignore_case"].as_py():
                return Like(self._node(part.arguments[0]), options["pattern"].as_py())
        return self._as_arrow_expression(part)

    def _as_arrow_expression(self, part: _Part) -> tree.ArrowExpression:
        entries = pa.KeyValueMetadata(self._entries[part.start : part.stop])
        schema, sink = pa.schema(list(self._constants.schema), entries), pa.BufferOutputStream()
        with pa.ipc.new_file(sink, schema) as writer:
            writer.write_batch(self._constants)
        paths = frozenset(inner.path for inner in self._parse(part.start, part.stop) if inner.path)
        return tree.ArrowExpression(self._deserialize(sink.getvalue()), paths)


def _flattened(junction: _Part) -> Iterator[_Part]:
    """Yield the conditions of `a | b | c` without recursion, since such a chain is nested as deeply as it is long."""
    waiting = [junction]
    while waiting:
        part = waiting.pop()
        if part.function == junction.function:
            waiting += reversed(part.arguments)
        else:
            yield part


def _metadata(schema: pa.Schema) -> Iterator[tuple[str, str]]:
    """Yield the schema's metadata from its FlatBuffer, since `schema.metadata` keeps one value per repeated key."""
    data: bytes = pa.ipc.read_message(schema.serialize()).metadata.to_pybytes()

    def number(code: str, position: int) -> int:
        return int(struct.unpack_from(code, data, position)[0])

    def follow(position: int) -> int:
        return position + number("<I", position)

    def field(table: int, index: int) -> int:
        vtable = table - number("<i", table)
        return follow(table + number("<H", vtable + 4 + 2 * index))

    def text(position: int) -> str:
        return data[position + 4 : position + 4 + number("<I", position)].decode()

    pairs = field(field(follow(0), _MESSAGE_HEADER), _SCHEMA_METADATA)
    for index in range(number("<I", pairs)):
        pair = follow(pairs + 4 + 4 * index)
        yield text(field(pair, _KEY)), text(field(pair, _VALUE))
