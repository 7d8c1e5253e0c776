"""Parses the assignments of `update --set`, such as `ratio = width / height`, and binds them to a dataset's columns."""

import dataclasses
import datetime
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dsio.errors import OptionError, did_you_mean
from dsio.filters import names
from dsio.filters.constants import LETTER, OPERATOR, QUOTED, unquote
from dsio.filters.evaluation import Evaluator
from dsio.filters.names import is_within
from dsio.filters.operands import Values
from dsio.filters.tree import Call, Column, Literal, Node
from dsio.schema import types
from dsio.schema.types import Columns

_TARGET = re.compile(rf"\s*({QUOTED}|{LETTER}+?(?<![-+*/%|:]))\s*=(?!=)(.*)", re.DOTALL)
_PUNCTUATION = re.compile(rf"{QUOTED}|[(\[,\])]")
_EXAMPLE = "write it like 'ratio = width / height'"


class AssignmentText(NamedTuple):
    """Contains an assignment as the user gave it."""

    target: str  # a column, or a dotted path to a field
    expression: str
    is_quoted: bool  # whether the target was in quotes, and so is not checked for typos


def _separated(text: str) -> Iterator[str]:
    """Split text at the commas that are outside quotes and brackets."""
    start = depth = 0
    for mark in _PUNCTUATION.finditer(text):
        depth += (mark[0] in ("(", "[")) - (mark[0] in (")", "]"))
        if mark[0] == "," and not depth:
            yield text[start : mark.start()]
            start = mark.end()
    yield text[start:]


def _as_expression(value: Any) -> str | None:
    """Return the expression for a value of a dict, or None if it cannot be one. Text is an expression already."""
    if isinstance(value, np.number | np.bool_) and not isinstance(value, np.timedelta64):
        value = value.item()
    if isinstance(value, datetime.date):
        return f"{'timestamp' if isinstance(value, datetime.datetime) else 'date'} '{value}'"
    if isinstance(value, float) and not math.isfinite(value):
        return f"cast('{value}' as double)"
    return str(value) if isinstance(value, str | int | float | None) else None


def _from_mapping(given: Mapping[Any, Any], prefix: str = "") -> Iterator[AssignmentText]:
    for key, value in given.items():
        if isinstance(value, Mapping):  # TOML nests a dotted key.
            yield from _from_mapping(value, f"{prefix}{key}.")
        elif isinstance(key, str) and key and (expression := _as_expression(value)) is not None:
            is_quoted = bool(re.fullmatch(QUOTED, key))
            yield AssignmentText(prefix + (unquote(key) if is_quoted else key), expression, is_quoted)
        else:
            raise OptionError(f"set takes an expression as text, or a number, and {key!r} has {value!r:.80}")


def _texts(given: Any) -> Iterator[AssignmentText]:
    if isinstance(given, Mapping):
        yield from _from_mapping(given)
    elif isinstance(given, list | tuple):
        for item in given:
            yield from _texts(item)
    elif isinstance(given, str):
        for part in _separated(given):
            match = _TARGET.fullmatch(part)
            if not (match and unquote(match[1]) and match[2].strip()):
                raise OptionError(f"cannot read --set {given!r:.300}; {_EXAMPLE}")
            yield AssignmentText(unquote(match[1]), match[2].strip(), match[1] != unquote(match[1]))
    else:
        raise OptionError(f"set takes text, a list or a dict, not {given!r:.80}; {_EXAMPLE}")


def _overlap(one: str, other: str) -> bool:
    return is_within(one, other) or is_within(other, one)


def read_assignments(given: Any) -> list[AssignmentText]:
    """Return the assignments in text, in a dict of targets and expressions, or in a list of either."""
    found = list(_texts(given))
    if not found:
        raise OptionError(f"set is empty; {_EXAMPLE}")
    for number, text in enumerate(found):
        if any(_overlap(text.target, earlier.target) for earlier in found[:number]):
            raise OptionError(f"--set sets {text.target!r} twice; give it one expression, or run two commands")
    return found


def _as_data(part: Any) -> Any:
    """Return a syntax tree as nested lists. Datasets store a hash of this, so it must never change."""
    if isinstance(part, Literal):
        return repr(part.constant)
    if isinstance(part, Node):
        fields = [field.name for field in dataclasses.fields(part) if field.compare]  # type: ignore[arg-type]
        return [type(part).__name__, *(_as_data(getattr(part, name)) for name in fields)]
    return list(map(_as_data, part)) if isinstance(part, tuple) else repr(part)


@dataclass(frozen=True)
class Assignment:
    """Computes one column or field from the stored values of each row."""

    text: AssignmentText
    expression: Node
    # The later assignments, as they were written, in which this target stands for its new value.
    readers: tuple["Assignment", ...] = ()

    @property
    def target(self) -> str:
        return self.text.target

    @property
    def reads(self) -> list[str]:
        """Returns the dotted names of the stored columns and fields that the expression uses."""
        return sorted(".".join(path) for path in self.expression.paths())

    @property
    def only_casts_target(self) -> bool:
        """Returns whether this is `x = cast(x as TYPE)`."""
        node = self.expression
        return isinstance(node, Call) and node.function == "cast" and node.arguments[0] == Column((self.target,))

    def reads_any(self, targets: Collection[str]) -> bool:
        return any(_overlap(name, target) for name in self.reads for target in targets)

    def as_data(self) -> Any:
        """Return the assignment in a form that does not depend on spaces, brackets or the case of keywords."""
        return [self.target, _as_data(self.expression)]

    def evaluate(self, columns: dict[str, pa.Array], features: Columns, count: int) -> Values:
        """Compute the value of each row. Raise `TypeMismatch` if a row has none, as after a division by zero."""
        evaluator = Evaluator(names.find_all(columns, features, self.expression.paths()), count)
        with evaluator.explaining(f"the expression for {self.target!r}", self.expression):
            return evaluator.values(self.expression)


def _advice(name: str, assignment: Assignment, paths: list[str], targets: list[str]) -> str:
    """Return the end of the error about a name that is no column."""
    if name in targets and name != assignment.target:
        return ". Put the assignment that adds it first"
    for path in paths:
        if name in OPERATOR.split(path) and path in assignment.text.expression:
            return f". Write `{path}` in backticks for the column of that name"
    return f"{did_you_mean(name, paths) or '.'} If it is text, put single quotes around it: '{name}'"


def _check_names(assignment: Assignment, features: Columns, targets: list[str]) -> None:
    columns = names.types_of(features)
    no_rows, paths = {name: pa.nulls(0, kind) for name, kind in columns.items()}, names.all_paths(columns)
    for name in assignment.reads:
        if names.find(no_rows, features, name) is None:
            names.check_is_outside_lists(name, features)
            advice = _advice(name, assignment, paths, targets)
            raise OptionError(f"the expression for {assignment.target!r} names {name!r}, which is no column{advice}")
    names.check_words(assignment.expression, paths, features)
    names.check_classes(assignment.expression, features)


def _swapped_with(target: str, assignments: list[Assignment]) -> list[str]:
    """Return the columns that only trade their values with the target, as in `a = b, b = a`, including itself."""
    copied_from = {found.target: found.reads[0] for found in assignments if isinstance(found.expression, Column)}
    name, cycle = target, []
    while name in copied_from:
        cycle.append(name := copied_from.pop(name))
    return cycle if name == target else []


def _check_is_unambiguous(bound: list[Assignment], as_written: list[Assignment]) -> None:
    """Refuse to read a stored value that an earlier assignment replaces. SQL would use the old one, pandas the new."""
    for number, earlier in enumerate(bound):
        target, swapped = earlier.target, _swapped_with(earlier.target, as_written)
        for later in as_written[number + 1 :]:
            stored = (name for name in later.reads if not (name == target and earlier.readers))
            if later.target not in swapped and any(_overlap(name, target) for name in stored):
                raise OptionError(
                    f"the expression for {later.target!r} reads {target!r}, which an earlier assignment changes, so it "
                    f"could mean the old or the new values. For the old ones, put the --set for {later.target!r} "
                    "first. For the new ones, run it as a second command"
                )


def bind(
    texts: list[AssignmentText], features: Columns, means_new_value: Callable[[Assignment, Assignment], bool]
) -> list[Assignment]:
    """Parse the expressions for a dataset with these columns, and check their names.

    Every expression reads the stored values. The exception is a column that an earlier assignment adds, whose name
    stands for that assignment's expression. On a rerun such a column exists, so `means_new_value(earlier, later)` must
    say whether the two assignments have run together before. Any other use of an earlier target is refused, except in
    a swap.
    """
    from dsio.filters.grammar import parse_value  # lark is slow to import

    columns, stored = names.types_of(features), dict(types.fields(features))
    targets = [text.target for text in texts]

    def is_column(number: int, word: str) -> bool:
        earlier = targets[:number]
        return word in earlier or (OPERATOR.split(word)[0] not in earlier and names.names_a_column(word, columns))

    def parsed(number: int, known: Mapping[str, Node]) -> Assignment:
        return Assignment(texts[number], parse_value(texts[number].expression, partial(is_column, number), known))

    as_written = [parsed(number, {}) for number in range(len(texts))]
    bound: list[Assignment] = []
    for number, target in enumerate(targets):
        assignment = parsed(number, {earlier.target: earlier.expression for earlier in bound if earlier.readers})
        _check_names(assignment, features, targets)
        readers = tuple(later for later in as_written[number + 1 :] if target in later.reads)
        if target not in stored or all(means_new_value(assignment, later) for later in readers):
            assignment = dataclasses.replace(assignment, readers=readers)
        bound.append(assignment)
    _check_is_unambiguous(bound, as_written)
    return bound


def warm_up() -> None:
    """Evaluate a trivial assignment. The first one builds the parser, and makes pyarrow import its optional modules."""
    (assignment,) = bind(read_assignments("x = coalesce(1 + 1)"), {}, lambda earlier, later: False)
    assignment.evaluate({}, {}, 1)
