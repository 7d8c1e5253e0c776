"""Choosing rows, and Parquet row groups, by a filter in any of its forms."""

import difflib
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from dsio.errors import OptionError, did_you_mean
from dsio.features import columnar, types
from dsio.features.columnar import Mask
from dsio.features.types import ClassLabel, Columns, Feature, Json, List, arrow_type
from dsio.filters.arrow_expression import ArrowExpression, serialized
from dsio.filters.tree import COMPARISONS, LENGTH_OF, And, Column, Literal, Membership, Node, Or, Path, compare

_Change = Callable[[pa.Array, Feature | None], pa.Array]

_ROW = "\0row"
_OPERATOR = re.compile("[-+*/]")
_SIGNS = {*COMPARISONS, "in", "not in"}
_STAND_INS = (pa.null(), pa.string(), pa.int64(), pa.bool_())  # types to try for a column that has no values


class RowFilter:
    """A filter given as text, a `(column, sign, value)` tuple or a pyarrow expression.

    In a list of these all must hold. In a list of lists of tuples, one of the lists must.
    """

    identity: str
    """The same for a filter as text, as tuples and as an expression. Stored datasets hold it."""
    names: frozenset[str]
    """The dotted names of the columns that it uses."""

    def __init__(self, given: Any, columns: Collection[str] = ()) -> None:
        """`columns` are those of the `words` that name one."""
        asked: set[str] = set()

        def is_column(word: str) -> bool:
            asked.add(word)
            return word in columns

        try:
            tree = _tree(given, is_column)
            self._expression = tree.to_arrow()
            self.identity = xxhash.xxh3_128_hexdigest(serialized(self._expression))
            self._paths = sorted(tree.paths())
            self.names = frozenset(_dotted(path) for path in self._paths)
        except OptionError:
            raise
        except (TypeError, ValueError, LookupError, OverflowError, pa.ArrowException) as error:
            raise OptionError(f"cannot use the filters {given!r} ({error}); one is like ('score', '>', 0.5)") from None
        self._nan_names = set(map(_dotted, tree.nan_paths()))
        self._text_paths = tree.text_paths()
        self._tested_for_null = set(map(_dotted, tree.null_tested()))
        self._compared = [(_dotted(path), value) for path, value in tree.compared_values()]
        self._given, self.may_hold = given, tree.may_hold
        self._words = {part for word in asked for part in (word, *_OPERATOR.split(word))} - {""}
        self._bound: dict[frozenset[str], RowFilter] = {}

    def may_use(self, column: str) -> bool:
        """Whether the filter names this column, or a path into it."""
        return any(_is_within(name, column) for name in (*self.names, *self._words))

    def for_columns(self, columns: Mapping[str, pa.DataType]) -> "RowFilter":
        """What the filter means for rows with these columns: a bare word is one of them, a path into one, or text."""
        named = frozenset(word for word in self._words if _names_a_column(word, columns))
        if named not in self._bound:
            self._bound[named] = RowFilter(self._given, named) if named else self
        return self._bound[named]

    def check_fields(self, features: Columns) -> None:
        """Raise for a path into a struct that has no such field, but one that is spelt nearly so."""
        columns = {name: arrow_type(feature) for name, feature in features.items()}
        for name in sorted(self.for_columns(columns).names - self._tested_for_null):
            paths = _paths_near(name, columns)
            near = difflib.get_close_matches(
                name.rpartition(".")[2], [it.rpartition(".")[2] for it in paths[1:]], 1, 0.75
            )
            if near and name not in paths:
                meant = next(path for path in paths[1:] if path.endswith(f".{near[0]}"))
                raise OptionError(
                    f"the filter names {name!r}, which the first samples do not have; did you mean {meant!r}? "
                    "If later ones have it, give its column's type with --features"
                )

    def about_near_names(self, features: Columns) -> list[str]:
        """Warnings for bare words that are taken as text, and are nearly the names of columns."""
        used = self.for_columns({name: arrow_type(feature) for name, feature in features.items()}).names
        near = {word: difflib.get_close_matches(word, features, 1, 0.8) for word in sorted(self._words - used)}
        return [
            f"the filter takes {word} as text; did you mean the column {found[0]!r}? If not, put quotes around it"
            for word, found in near.items()
            if found and word not in features and not _OPERATOR.search(word)
        ]

    def for_stored(self, features: Columns) -> "RowFilter":
        """`for_columns`, where all columns are known. Raises for a name that is no column, or no class."""
        columns = {name: arrow_type(feature) for name, feature in features.items()}
        bound = self.for_columns(columns)
        for name in sorted(bound.names):
            if name not in _paths_near(name, columns):
                for path, feature in types.fields(features):
                    if isinstance(feature, List) and _is_within(name, path):
                        raise _inside_list(path)
                paths = [path for column, kind in columns.items() for path in _paths_in(kind, column)]
                raise OptionError(f"the filter names {name!r}, which is no column{did_you_mean(name, paths)}")
        labels = {path: feature for path, feature in types.fields(features) if isinstance(feature, ClassLabel)}
        for name, value in bound._compared:
            if name in labels:
                _check_class(name, list(labels[name].names), value)
        return bound

    def columns_among(self, names: Iterable[str]) -> list[str]:
        """Those that it may read. A bare word whose column is left out would count as text."""
        return list(filter(self.may_use, names))

    def row_groups(self, file: BinaryIO) -> set[int] | None:
        """Those of a Parquet file whose statistics allow a match; None where they cannot tell."""
        import pyarrow.dataset as ds

        try:
            fragment = ds.ParquetFileFormat().make_fragment(file)
            return self.for_columns({it.name: it.type for it in fragment.physical_schema})._possible_groups(fragment)
        except pa.ArrowException:
            return None

    def _possible_groups(self, fragment: Any) -> set[int] | None:
        floats = [leaf.path for leaf in fragment.metadata.schema if leaf.physical_type in ("FLOAT", "DOUBLE")]
        if any(_is_within(leaf, name) for leaf in floats for name in self._nan_names):
            return None
        numbers = {leaf.path for leaf in fragment.metadata.schema if _is_integer(leaf)}
        if numbers.intersection(map(_dotted, self._text_paths)):  # labels, whose statistics are not of their names
            return None
        # Where none can match, one is read all the same: the empty result still needs its columns.
        return {group.id for group in fragment.subset(self._expression).row_groups} or {0}

    def mask(self, columns: dict[str, pa.Array], features: Columns, count: int, seen: set[str]) -> Mask:
        """Which of `count` rows match. An absent column is null. The names that are present are added to `seen`."""
        bound = self.for_columns({name: column.type for name, column in columns.items()})
        mask = bound._mask(columns, features, count, seen)
        seen |= self.names - bound.names  # words that have turned out to be calculations or numbers
        return mask

    def _mask(self, columns: dict[str, pa.Array], features: Columns, count: int, seen: set[str]) -> Mask:
        typed = {}
        for path in self._paths:
            column, feature = self._find(columns, features, _dotted(path))
            if column is not None:
                seen.add(_dotted(path))
                if not pa.types.is_null(column.type):
                    typed[path] = (
                        (_lengths(column, _dotted(path)), None) if path[0].startswith(LENGTH_OF) else (column, feature)
                    )
        # Not left to trial: Arrow would read the '1' of `label in ('1')` as the number of a class.
        named = [path for path in typed if path in self._text_paths and isinstance(typed[path][1], ClassLabel)]
        typed |= {path: (columnar.label_names(*typed[path]), None) for path in named}
        cause = ""
        for stand_in, changes in itertools.product(_STAND_INS, _SPELLINGS):
            try:
                inputs = {
                    path: _respelt(*typed[path], changes) if path in typed else pa.nulls(count, stand_in)
                    for path in self._paths
                }
                return self._evaluate(inputs, count)
            except pa.ArrowException as error:
                cause = cause or str(error).partition("\n")[0]
        hint = "Compare numbers with numbers, and put quotes around text that looks like one"
        if named:
            hint += f", and compare {_dotted(named[0])!r} with names only or with numbers only"
        for path, (_, feature) in typed.items():
            if isinstance(feature, List) and _dotted(path) not in self._tested_for_null:
                raise _inside_list(_dotted(path))
        is_text = isinstance(self._given, str) or (isinstance(self._given, list) and isinstance(self._given[0], str))
        shown = self._given if is_text else self._expression
        kinds = ", ".join(f"{_dotted(path)} is {types.describe(it)}" for path, (_, it) in typed.items() if it)
        raise OptionError(f"the filter {shown} does not suit the columns' types: {kinds or cause}. {hint}")

    def _find(
        self, columns: dict[str, pa.Array], features: Columns, dotted: str
    ) -> tuple[pa.Array | None, Feature | None]:
        """A name is a column exactly, or else a path into a struct."""
        rest = dotted
        while True:
            name = max((name for name in columns if _is_within(rest, name)), key=len, default=None)
            if name is None:
                return None, None
            column, feature = columns[name], features.get(name)
            if isinstance(feature, Json) and not feature.only_empty:
                raise OptionError(
                    f"cannot filter on {dotted!r}: {name!r} holds values of mixed types. "
                    "Give it one type with --features"
                )
            if rest == name:
                return column, feature
            if isinstance(feature, List) and any(_is_within(path, rest) for path, _ in types.leaves(feature, name)):
                raise _inside_list(dotted.removesuffix(rest) + name)
            if isinstance(feature, dict):
                features = feature
            elif pa.types.is_struct(column.type) and name in self.names:  # media shows its fields only if named whole
                features = {}
            else:
                return None, None
            columns, rest = columnar.fields_of(column), rest[len(name) + 1 :]

    def _evaluate(self, inputs: dict[Path, pa.Array], count: int) -> Mask:
        table = pa.table({_ROW: pa.array(np.arange(count)), **_nested(inputs)})
        kept = columnar.one_array(table.filter(self._expression).column(_ROW))
        mask = np.zeros(count, bool)
        mask[columnar.to_numpy(kept)] = True
        return mask


def _check_class(column: str, classes: list[str], value: Any) -> None:
    if isinstance(value, str) and value not in classes:
        raise OptionError(f"{column!r} has no class {value!r}{did_you_mean(value, classes)}")
    if type(value) is int and str(value) in classes and classes.index(str(value)) != value:
        raise OptionError(
            f"the classes of {column!r} are named by numbers, and {value} would count as a place among them; "
            f"write '{value}' in quotes for the class of that name"
        )


def _inside_list(name: str) -> OptionError:
    return OptionError(
        f"a filter cannot look inside the list {name!r}; it can only test its length, as in 'len({name}) > 0'. "
        "To choose by its items, use a map that returns None for the rows to drop, or that adds a column to filter on"
    )


def _is_integer(leaf: Any) -> bool:
    """Of a Parquet column. Dates and times are stored as integers too."""
    return leaf.physical_type in ("INT32", "INT64") and leaf.logical_type.type in ("NONE", "INT")


def _dotted(path: Path) -> str:
    return ".".join(path).removeprefix(LENGTH_OF)


def _paths_in(kind: pa.DataType, path: str) -> Iterator[str]:
    yield path
    for field in kind if pa.types.is_struct(kind) else ():
        yield from _paths_in(field.type, f"{path}.{field.name}")


def _paths_near(name: str, columns: Mapping[str, pa.DataType]) -> list[str]:
    """The column that it is or leads into, and then all of that one's fields."""
    return [path for column, kind in columns.items() if _is_within(name, column) for path in _paths_in(kind, column)]


def _names_a_column(word: str, columns: Mapping[str, pa.DataType]) -> bool:
    """`json.a/json.b` may be a field that these rows lack, unless `json.a` is one that they have."""
    paths = _paths_near(word, columns)
    return word in paths or (bool(paths) and _OPERATOR.split(word)[0] not in paths)


def _lengths(column: pa.Array, name: str) -> pa.Array:
    for length in (pc.utf8_length, pc.binary_length, pc.list_value_length):
        with suppress(pa.ArrowNotImplementedError):
            return length(column)
    raise OptionError(f"len takes text, bytes or a list, and {name!r} is none of these")


def _tree(given: Any, is_column: Callable[[str], bool]) -> Node:
    if isinstance(given, pc.Expression):
        return ArrowExpression(given)
    if isinstance(given, str):
        from dsio.filters.grammar import parse  # lark is slow to import

        return parse(given, is_column)
    if _is_condition(given):
        return _condition(*given)
    are_alternatives = all(
        isinstance(item, list | tuple) and isinstance(item[0], list | tuple) and not _is_condition(item)
        for item in given
    )
    conditions = tuple(_tree(item, is_column) for item in given)
    return Or(conditions) if are_alternatives else And(conditions)


def _is_condition(given: Any) -> bool:
    return len(given) == 3 and isinstance(given[1], str) and given[1] in _SIGNS


def _condition(name: str | Path, sign: str, value: Any) -> Node:
    column = Column(name if isinstance(name, tuple) else (name,))
    if sign in COMPARISONS:
        return compare(column, sign, ArrowExpression(value) if isinstance(value, pc.Expression) else Literal(value))
    if isinstance(value, str | bytes):
        raise OptionError(f"{sign!r} takes a list of values; write {(name, sign, [value])!r}")
    return Membership(column, pa.array(list(value)), negated=sign == "not in")


def _is_within(name: str, outer: str) -> bool:
    return name == outer or name.startswith(f"{outer}.")


def _nested(inputs: dict[Path, pa.Array]) -> dict[str, pa.Array]:
    """Columns in which each array lies at its path."""
    columns = {}
    for name in dict.fromkeys(path[0] for path in inputs):
        whole = inputs.get((name,))
        fields = _nested({path[1:]: array for path, array in inputs.items() if path[0] == name and len(path) > 1})
        if whole is None:
            columns[name] = columnar.make_structs(fields)
        elif fields:  # both a struct and fields of it are named
            others = columnar.fields_of(whole) if pa.types.is_struct(whole.type) else {}
            columns[name] = columnar.make_structs(others | fields, columnar.null_mask(whole))
        else:
            columns[name] = whole
    return columns


def _respelt(column: pa.Array, feature: Feature | None, changes: Iterable[_Change]) -> pa.Array:
    for change in changes:
        column = change(column, feature)
    return column


def _as_floats(column: pa.Array, feature: Feature | None) -> pa.Array:
    """Arrow would compare integers with 0.5 as float32, and fail on large ones."""
    return column.cast(pa.float64()) if pa.types.is_integer(column.type) else column


def _as_dates_in_text(column: pa.Array, feature: Feature | None) -> pa.Array:
    """As in `2024-01-31`, whose order is that of the days."""
    return column.cast(pa.string()) if pa.types.is_date(column.type) else column


_SPELLINGS: list[tuple[_Change, ...]] = [  # tried in this order, until one suits the filter
    (*labels, *dates, *numbers)
    for dates in ((), (_as_dates_in_text,))
    for labels in ((), (columnar.label_names,))
    for numbers in ((), (_as_floats,))
]
