"""The nodes of a parsed filter. `evaluation.py` gives them their meaning."""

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

Path: TypeAlias = tuple[str, ...]  # a column's name, then those of fields inside it
Ranges: TypeAlias = Mapping[str, tuple[Any, Any]]  # the lowest and highest value, by dotted path

COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}  # the sign that means the same once the sides are swapped
ARITHMETIC = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide"}


class Node(ABC):
    """A value or a condition, for each row."""

    @abstractmethod
    def to_arrow(self) -> pc.Expression:
        """Return the expression whose hash identifies the node. It is never run.

        Stored datasets hold that hash, so a node must keep building the expression in the same way.
        """

    def children(self) -> tuple["Node", ...]:
        """Return the nodes directly below this one."""
        return tuple(value for value in vars(self).values() if isinstance(value, Node))

    def walk(self) -> Iterator["Node"]:
        """Yield this node and all that lie below it."""
        yield self
        for child in self.children():
            yield from child.walk()

    def paths(self) -> set[Path]:
        """Return the columns and fields that it reads."""
        return {path for child in self.children() for path in child.paths()}


@dataclass(frozen=True)
class Column(Node):
    """A column, or a field inside one."""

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
    """The characters of a text, the bytes of a binary value, or the items of a list."""

    column: Column

    def to_arrow(self) -> pc.Expression:
        return pc.field((f"\0len {self.column.name}",))


@dataclass(frozen=True)
class Literal(Node):
    """One value for all rows. `word` is how the filter's text spelt it, unless that was in single quotes."""

    value: Any
    word: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        constant(self.value)  # which refuses null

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
    """`left sign right`, with a sign from `COMPARISONS`. It is null where either side is."""

    left: Node
    sign: str
    right: Node

    def to_arrow(self) -> pc.Expression:
        sides = self.left, self.right
        if any(isinstance(side, Arithmetic) for side in sides):
            return COMPARISONS[self.sign](*map(_as_float, sides))
        return COMPARISONS[self.sign](*(side.to_arrow() for side in sides))

    def with_literal_last(self) -> "Comparison":
        """Return `x > 1` for `1 < x`."""
        if isinstance(self.left, Literal):
            return Comparison(self.right, MIRRORED.get(self.sign, self.sign), self.left)
        return self


@dataclass(frozen=True)
class Arithmetic(Node):
    """`left sign right`, with a sign from `ARITHMETIC`."""

    left: Node
    sign: str
    right: Node

    def to_arrow(self) -> pc.Expression:
        return getattr(pc, ARITHMETIC[self.sign])(_as_float(self.left), _as_float(self.right))


@dataclass(frozen=True)
class Like(Node):
    """SQL's `like`: `%` stands for any text and `_` for one character, unless a backslash comes before it."""

    operand: Node
    pattern: str
    negated: bool

    def to_arrow(self) -> pc.Expression:
        matches = pc.match_like(self.operand.to_arrow(), self.pattern)
        return ~matches if self.negated else matches


@dataclass(frozen=True)
class Membership(Node):
    """`in`, or `not in`. `words` are the values that the filter's text spelt without single quotes.

    The list may be long, so whatever is derived from it is kept, and is not derived again for each batch or fragment.
    """

    operand: Node
    values: tuple[Any, ...]
    negated: bool
    words: frozenset[str] = field(default=frozenset(), compare=False)
    prepared: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)  # for each type of column

    def __post_init__(self) -> None:
        kinds = {
            Decimal if type(value) is int else str if isinstance(value, str) else type(value)
            for value in self.constants
        }
        if len(kinds) > 1:
            raise OptionError(
                "cannot use the filter: the values after 'in' must be all numbers or all text. "
                "Put quotes around text that looks like a number"
            )

    @cached_property
    def constants(self) -> list[Constant]:
        return list(map(constant, self.values))

    @cached_property
    def in_order(self) -> list[Any]:
        """The texts or the numbers of the list, sorted. It is empty if the list has NaN or anything else."""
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
    """`is null`, or `is not null`. NaN is not null."""

    operand: Node
    negated: bool

    def to_arrow(self) -> pc.Expression:
        operand = self.operand.to_arrow()
        return operand.is_valid() if self.negated else operand.is_null()


@dataclass(frozen=True)
class Not(Node):
    """The condition is false. It is null where the condition is."""

    condition: Node

    def to_arrow(self) -> pc.Expression:
        return ~self.condition.to_arrow()


@dataclass(frozen=True)
class _Junction(Node):
    conditions: tuple[Node, ...]

    def children(self) -> tuple[Node, ...]:
        return self.conditions


class And(_Junction):
    """All the conditions hold."""

    def to_arrow(self) -> pc.Expression:
        return functools.reduce(operator.and_, (condition.to_arrow() for condition in self.conditions))


class Or(_Junction):
    """At least one of the conditions holds."""

    def to_arrow(self) -> pc.Expression:
        return functools.reduce(operator.or_, (condition.to_arrow() for condition in self.conditions))
