"""Evaluates a filter's syntax tree on a batch of columns, with SQL's three-valued logic."""

import functools
import itertools
import re
from contextlib import suppress
from decimal import Decimal
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dsio.errors import OptionError
from dsio.filters import comparing, tree
from dsio.filters.comparing import Incomparable, ValueSet
from dsio.filters.constants import Constant, WrittenNumber
from dsio.filters.tree import Column, Comparison, Literal, Node, Path
from dsio.schema import columnar, types
from dsio.schema.types import ClassLabel, Feature, File, Json

_NULL_COLUMN_TYPES = (pa.null(), pa.string(), pa.int64(), pa.bool_())  # types to try for a column that has no values
_DECIMAL_DIGITS = 38  # In arithmetic, a number with more digits becomes a float.


class Values(NamedTuple):
    """Contains a node's value for each row. `feature` is set only if the node is a column."""

    array: pa.Array
    feature: Feature | None = None

    @property
    def is_absent(self) -> bool:
        return bool(pa.types.is_null(self.array.type))

    def compared_with(self, value: Constant | None) -> pa.Array:
        """Return the array to compare with `value`: class names for a label and a string, else stored values."""
        return columnar.label_names(*self) if isinstance(value, str) else self.array


def inside_list(name: str) -> OptionError:
    return OptionError(
        f"a filter cannot look inside the list {name!r}; it can only test its length, as in 'len({name}) > 0'. "
        "To choose by its items, use a map that returns None for the rows to drop, or that adds a column to filter on"
    )


def mixed_types(name: str, column: str) -> OptionError:
    return OptionError(
        f"cannot filter on {name!r}: {column!r} holds values of mixed types. Give it one type with --features"
    )


class Evaluator:
    """Evaluates nodes for `count` rows. A path that is missing from `inputs` is null in every row."""

    def __init__(self, inputs: dict[Path, Values], count: int) -> None:
        self._inputs, self._count = inputs, count

    def truth(self, condition: Node) -> pa.Array:
        """Return true, false or null for each row. Raise an `OptionError` if the column types do not fit."""
        try:
            array = self._values(condition).array
            if not (pa.types.is_boolean(array.type) or pa.types.is_null(array.type)):
                raise Incomparable("A condition must be true or false")
            return array.cast(pa.bool_())
        except (Incomparable, pa.ArrowException) as error:
            features = {".".join(path): self._values(Column(path)).feature for path in sorted(condition.paths())}
            kinds = ", ".join(f"{name} is {types.describe(feature)}" for name, feature in features.items() if feature)
            advice = str(error).partition("\n")[0]
            raise OptionError(f"the filter does not suit the columns' types: {kinds}. {advice}") from None

    def _values(self, node: Node) -> Values:
        match node:
            case Column():
                return self._inputs.get(node.path) or Values(pa.nulls(self._count))
            case tree.Translation():
                return self._values(node.meaning)
            case Literal():
                return Values(pa.repeat(_scalar(node), self._count))
            case tree.Length():
                return Values(_lengths(self._operand(node.column, may_be_list=True), node.column.name))
            case tree.Arithmetic():
                return Values(_calculate(self._operand(node.left).array, node.sign, self._operand(node.right).array))
            case Comparison():
                return Values(self._compare(node.with_literal_last()))
            case tree.Like():
                return Values(_like(self._operand(node.operand).compared_with(node.pattern), node.pattern))
            case tree.Membership() | tree.NullTest():
                result = self._test(node)
                return Values(pc.invert(result) if node.negated else result)
            case tree.Not():
                return Values(pc.invert(self.truth(node.condition)))
            case tree.And() | tree.Or():
                join = pc.and_kleene if isinstance(node, tree.And) else pc.or_kleene
                return Values(functools.reduce(join, map(self.truth, node.conditions)))
        assert isinstance(node, tree.ArrowExpression)
        return Values(self._evaluate_with_arrow(node))

    def _operand(self, node: Node, may_be_list: bool = False) -> Values:
        """Evaluate an operand. Raise for a column of JSON or media, and for a list unless `may_be_list`."""
        values = self._values(node)
        if isinstance(node, Column):
            if isinstance(values.feature, Json):
                raise mixed_types(node.name, node.name)
            if pa.types.is_nested(values.array.type) and not (may_be_list or pa.types.is_struct(values.array.type)):
                raise inside_list(node.name)
            if isinstance(values.feature, File):
                raise Incomparable(f"Name one of its fields, {node.name}.path or {node.name}.bytes")
        return values

    def _compare(self, node: Comparison) -> pa.Array:
        left = self._operand(node.left)
        right = None if isinstance(node.right, Literal) else self._operand(node.right)
        if left.is_absent or (right and right.is_absent):
            return pa.nulls(self._count, pa.bool_())
        if right is None:
            assert isinstance(node.right, Literal)
            value = node.right.constant
            return comparing.compare_with_constant(left.compared_with(value), node.sign, value)
        if isinstance(left.feature, ClassLabel) and isinstance(right.feature, ClassLabel):
            if any(one != other for one, other in zip(left.feature.names, right.feature.names, strict=False)):
                raise Incomparable("Their classes are numbered differently. Give both the same names with --features")
        elif columnar.is_text(left.array.type) or columnar.is_text(right.array.type):
            return comparing.compare_columns(columnar.label_names(*left), node.sign, columnar.label_names(*right))
        return comparing.compare_columns(left.array, node.sign, right.array)

    def _test(self, node: tree.Membership | tree.NullTest) -> pa.Array:
        if isinstance(node, tree.NullTest):
            return self._values(node.operand).array.is_null()
        operand = self._operand(node.operand)
        if operand.is_absent:
            return pa.nulls(self._count, pa.bool_())
        column = operand.compared_with(next(iter(node.constants), None))
        if column.type not in node.value_sets:
            node.value_sets[column.type] = ValueSet.of(node.constants, column.type)
        return node.value_sets[column.type].contains(column)

    def _evaluate_with_arrow(self, node: tree.ArrowExpression) -> pa.Array:
        """Evaluate with Arrow, trying input types in turn, since Arrow does not say which types a function needs."""
        from pyarrow import acero

        given = {path: self._values(Column(path)) for path in node.columns}
        for name in (".".join(path) for path, values in given.items() if isinstance(values.feature, Json)):
            raise mixed_types(name, name)
        errors = []
        for null_type, as_names, as_floats in itertools.product(_NULL_COLUMN_TYPES, (False, True), (False, True)):
            inputs = {}
            for path, values in given.items():
                array = columnar.label_names(*values) if as_names else values.array
                array = pa.nulls(self._count, null_type) if values.is_absent else array
                try_floats = as_floats and pa.types.is_integer(array.type)  # With 0.5, Arrow would pick float32.
                inputs[path] = array.cast(pa.float64(), safe=False) if try_floats else array
            table = pa.table({"\0row": pa.nulls(self._count), **_nested(inputs)})
            steps = [
                acero.Declaration("table_source", acero.TableSourceNodeOptions(table)),
                acero.Declaration("project", acero.ProjectNodeOptions([node.expression])),
            ]
            try:
                return columnar.one_array(acero.Declaration.from_sequence(steps).to_table(use_threads=False).column(0))
            except pa.ArrowException as error:
                errors.append(error)
        raise errors[0]


def _scalar(literal: Literal) -> pa.Scalar:
    """Convert a literal to an Arrow scalar. A number stays exact, unless it has an exponent or over 38 digits."""
    value = literal.constant
    if isinstance(value, bool) or not isinstance(value, int | Decimal):
        return pa.scalar(literal.value)
    if isinstance(value, int) and abs(value) < 2**63:
        return pa.scalar(value, pa.int64())
    digits = literal.value.digits if isinstance(literal.value, WrittenNumber) else str(value)
    is_exact = re.fullmatch(r"[-.\d]+", digits) and sum(map(str.isdigit, digits)) <= _DECIMAL_DIGITS
    return pa.scalar(Decimal(value) if is_exact else float(digits))


def _calculate(left: pa.Array, sign: str, right: pa.Array) -> pa.Array:
    """Return `left sign right`. Integers and decimals stay exact, unless they are divided or combined with a float."""
    if pa.null() in (left.type, right.type):
        return pa.nulls(len(left))
    left, right = (side.cast(pa.int64()) if pa.types.is_boolean(side.type) else side for side in (left, right))
    if not (comparing.is_numeric(left.type) and comparing.is_numeric(right.type)):
        raise Incomparable(f"{sign} takes numbers")
    function, floats = tree.ARITHMETIC[sign], comparing.common_float(left.type, right.type)
    if not floats and sign != "/":
        if pa.types.is_integer(left.type) and pa.types.is_integer(right.type):
            with suppress(pa.ArrowInvalid):  # The result overflows int64.
                return pc.call_function(f"{function}_checked", [left.cast(pa.int64()), right.cast(pa.int64())])
        with suppress(pa.ArrowInvalid):  # The result overflows the widest decimal.
            return pc.call_function(function, [comparing.as_decimals(left), comparing.as_decimals(right)])
    return pc.call_function(function, [comparing.as_floats(side, floats or pa.float64()) for side in (left, right)])


def _lengths(values: Values, name: str) -> pa.Array:
    if values.is_absent:
        return values.array
    for length in (pc.utf8_length, pc.binary_length, pc.list_value_length):
        with suppress(pa.ArrowNotImplementedError):
            return length(values.array)
    raise OptionError(f"len takes text, bytes or a list, and {name!r} is none of these")


def _like(column: pa.Array, pattern: str) -> pa.Array:
    if pa.types.is_date(column.type) or pa.types.is_null(column.type):
        column = column.cast(pa.string())
    if not (columnar.is_text(column.type) or columnar.is_bytes(column.type)):
        raise Incomparable("like takes text")
    if "\\" not in pattern:
        return pc.match_like(column, pattern)
    # Arrow's fast paths for simple patterns ignore escapes.
    parts = re.findall(r"\\?.", pattern, re.DOTALL)
    regex = "".join({"%": ".*", "_": "."}.get(part) or f"\\x{{{ord(part[-1]):x}}}" for part in parts)
    return pc.match_substring_regex(column, f"(?s)^{regex}$")


def _nested(inputs: dict[Path, pa.Array]) -> dict[str, pa.Array]:
    """Assemble arrays that are keyed by path into top-level columns, with structs for the nested paths."""
    columns = {}
    for name in dict.fromkeys(path[0] for path in inputs):
        whole = inputs.get((name,))
        fields = _nested({path[1:]: array for path, array in inputs.items() if path[0] == name and len(path) > 1})
        if whole is None:
            columns[name] = columnar.make_structs(fields)
        elif fields:  # The filter names both a struct and some of its fields.
            others = columnar.fields_of(whole) if pa.types.is_struct(whole.type) else {}
            columns[name] = columnar.make_structs(others | fields, columnar.null_mask(whole))
        else:
            columns[name] = whole
    return columns
