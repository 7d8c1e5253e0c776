"""Defines the syntax tree of a filter, which `evaluation.py` evaluates."""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from dsio.errors import OptionError
from dsio.filters.constants import Constant, constant

Path: TypeAlias = tuple[str, ...]  # a column's name, followed by the names of nested fields
Ranges: TypeAlias = Mapping[str, tuple[Any, Any]]  # the minimum and maximum, by dotted path

COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
ARROW_SIGNS = {"equal": "=", "not_equal": "!=", "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}
ARROW_COMPARISONS = {sign: function for function, sign in ARROW_SIGNS.items()} | {"==": "equal"}
MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}  # the equivalent sign when the operands are swapped
ARITHMETIC = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide"}


class Node(ABC):
    """Represents an expression that gives a value or a condition for each row."""

    @abstractmethod
    def to_arrow(self) -> pc.Expression:
        """Return the expression whose hash identifies the node. The expression is never evaluated.

        Datasets store that hash, so the way in which a node builds its expression must never change.
        """

    def children(self) -> tuple["Node", ...]:
        """Return the nodes directly below this one."""
        return tuple(value for value in vars(self).values() if isinstance(value, Node))

    def walk(self) -> Iterator["Node"]:
        """Yield this node and all of its descendants."""
        yield self
        for child in self.children():
            yield from child.walk()

    def paths(self) -> set[Path]:
        """Return the columns and fields that the node reads."""
        return {path for child in self.children() for path in child.paths()}


@dataclass(frozen=True)
class Column(Node):
    """Refers to a column or a nested field."""

    path: Path

    @property
    def name(self) -> str:
        return ".".join(self.path)

    def to_arrow(self) -> pc.Expression:
        return pc.field(self.path)

    def paths(self) -> set[Path]:
        return {self.path}


@dataclass(frozen=True)
class Length(Node):
    """Counts the characters of a string, the bytes of a binary value, or the items of a list."""

    column: Column

    def to_arrow(self) -> pc.Expression:
        return pc.field((f"\0len {self.column.name}",))


@dataclass(frozen=True)
class Literal(Node):
    """Gives the same value for all rows. `word` is its source text, unless that was a single-quoted string."""

    value: Any
    word: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        constant(self.value)  # This raises for null and for unsupported types.

    @cached_property
    def constant(self) -> Constant:
        return constant(self.value)

    def to_arrow(self) -> pc.Expression:
        try:
            return pc.scalar(self.value)
        except (OverflowError, TypeError, pa.ArrowException):  # such as an integer beyond int64
            return pc.scalar(f"\0{self.constant!r}")


def _as_float(node: Node) -> pc.Expression:
    return node.to_arrow().cast(pa.float64(), safe=False)


@dataclass(frozen=True)
class Comparison(Node):
    """Compares two operands with a sign from `COMPARISONS`. The result is null if either operand is null."""

    left: Node
    sign: str
    right: Node

    def to_arrow(self) -> pc.Expression:
        sides = self.left, self.right
        if any(isinstance(side, Arithmetic) for side in sides):
            return COMPARISONS[self.sign](*map(_as_float, sides))
        return COMPARISONS[self.sign](*(side.to_arrow() for side in sides))

    def with_literal_last(self) -> "Comparison":
        """Return the same comparison with the literal on the right, such as `x > 1` for `1 < x`."""
        if isinstance(self.left, Literal):
            return Comparison(self.right, MIRRORED.get(self.sign, self.sign), self.left)
        return self


@dataclass(frozen=True)
class Arithmetic(Node):
    """Combines two numbers with a sign from `ARITHMETIC`."""

    left: Node
    sign: str
    right: Node

    def to_arrow(self) -> pc.Expression:
        return getattr(pc, ARITHMETIC[self.sign])(_as_float(self.left), _as_float(self.right))


@dataclass(frozen=True)
class Like(Node):
    """Matches an SQL `like` pattern: `%` is any text, `_` is one character, and a backslash escapes them."""

    operand: Node
    pattern: str
    negated: bool

    def to_arrow(self) -> pc.Expression:
        matches = pc.match_like(self.operand.to_arrow(), self.pattern)
        return ~matches if self.negated else matches


@dataclass(frozen=True)
class Membership(Node):
    """Tests `in` or `not in`. `words` are the strings that were written without single quotes.

    The list may be long, so everything derived from it is cached across batches and fragments.
    """

    operand: Node
    values: tuple[Any, ...]
    negated: bool
    words: frozenset[str] = field(default=frozenset(), compare=False)
    value_sets: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)  # a `ValueSet` by column type

    def __post_init__(self) -> None:
        kinds = {str if isinstance(value, str) else type(value) for value in self.constants}
        if len(kinds) > 1 and kinds != {int, Decimal}:
            raise OptionError(
                "cannot use the filter: the values after 'in' must be all numbers or all text. "
                "Put quotes around text that looks like a number"
            )

    @cached_property
    def constants(self) -> list[Constant]:
        return list(map(constant, self.values))

    @cached_property
    def sorted_values(self) -> list[Any]:
        """Returns the strings or numbers in order, or an empty list if there is a NaN or a value of another type."""
        values: list[Any] = self.constants
        is_sortable = all(isinstance(value, str | int | Decimal) and value == value for value in values)
        return sorted(values) if is_sortable else []

    @cached_property
    def has_only_integers(self) -> bool:
        return all(isinstance(value, int) for value in self.constants)

    def to_arrow(self) -> pc.Expression:
        try:
            values = pa.array(self.values)
        except (OverflowError, TypeError, pa.ArrowException):  # such as integers beyond int64
            values = pa.array([f"\0{value!r}" for value in self.constants])
        is_member = self.operand.to_arrow().isin(values)
        return ~is_member if self.negated else is_member


@dataclass(frozen=True)
class NullTest(Node):
    """Tests `is null` or `is not null`. NaN is not null."""

    operand: Node
    negated: bool

    def to_arrow(self) -> pc.Expression:
        operand = self.operand.to_arrow()
        return operand.is_valid() if self.negated else operand.is_null()


@dataclass(frozen=True)
class Not(Node):
    """Negates a condition. Null stays null."""

    condition: Node

    def to_arrow(self) -> pc.Expression:
        return ~self.condition.to_arrow()


@dataclass(frozen=True)
class _Junction(Node):
    conditions: tuple[Node, ...]

    def children(self) -> tuple[Node, ...]:
        return self.conditions


class And(_Junction):
    """Is true where all of the conditions are true."""

    def to_arrow(self) -> pc.Expression:
        return functools.reduce(operator.and_, (condition.to_arrow() for condition in self.conditions))


class Or(_Junction):
    """Is true where at least one of the conditions is true."""

    def to_arrow(self) -> pc.Expression:
        return functools.reduce(operator.or_, (condition.to_arrow() for condition in self.conditions))
