"""Turns a filter's syntax tree back into text with the same meaning."""

from decimal import Decimal

from dsio.filters.constants import Constant, Time, format_time
from dsio.filters.tree import And, Column, Comparison, Like, Literal, Membership, Node, Not, NullTest, Or, Translation


class Inexpressible(Exception):
    """Signals that a part of a pyarrow expression has no equivalent in the filter language."""


def to_text(condition: Node) -> str:
    """Format a condition that came from tuples or pyarrow as filter text. Raise `Inexpressible` if it has none."""
    match condition:
        case Translation():
            return to_text(condition.meaning)
        case And() | Or():
            separator = " and " if isinstance(condition, And) else " or "
            return separator.join(f"({to_text(inner)})" for inner in condition.conditions)
        case Not():
            return f"not ({to_text(condition.condition)})"
        case Column():
            return f"{_column(condition)} = true"
        case Comparison():
            comparison = condition.with_literal_last()
            right = comparison.right
            other = _constant(right.constant) if isinstance(right, Literal) else f"({_column(right)})"
            return f"{_column(comparison.left)} {comparison.sign} {other}"
        case NullTest():
            return f"{_column(condition.operand)} is {'not ' * condition.negated}null"
        case Like():
            pattern = _constant(condition.pattern) + " escape '\\'" * ("\\" in condition.pattern)
            return f"{_column(condition.operand)} like {pattern}"
        case Membership():
            return _membership(condition)
    raise Inexpressible


def _membership(condition: Membership) -> str:
    column = _column(condition.operand)
    if not condition.values:
        return f"{column} {'=' if condition.negated else '!='} ({column})"
    # A list can contain only numbers or strings, so NaN, the infinities and timestamps are compared one by one.
    listed, parts = [], []
    for value in condition.constants:
        if isinstance(value, Time) or (isinstance(value, Decimal) and not value.is_finite()):
            parts.append(f"{column} = {_constant(value)}")
        else:
            listed.append(_constant(value))
    if not parts:
        return f"{column} {'not ' * condition.negated}in ({', '.join(listed)})"
    parts += [f"{column} in ({', '.join(listed)})"] if listed else []
    return f"{'not ' * condition.negated}({' or '.join(parts)})"


def _quoted(text: str, quote: str) -> str:
    return quote + text.replace(quote, quote * 2) + quote


def _column(node: Node) -> str:
    node = node.meaning if isinstance(node, Translation) else node
    if not isinstance(node, Column):
        raise Inexpressible
    return _quoted(node.name, "`")


def _constant(value: Constant) -> str:
    match value:
        case bool():
            return str(value).lower()
        case str():
            return _quoted(value, "'")
        case bytes():
            return _quoted("".join(f"\\x{byte:02x}" for byte in value), "'")
        case Time():
            prefix = "timestamp " if value.kind == "timestamp" and not value.nanoseconds % 1000 else ""
            return f"{prefix}'{format_time(value)}'"
        case Decimal() if not value.is_finite():
            return f"'{float(value)}'"
    return str(value)
