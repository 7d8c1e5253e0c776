"""Writing a filter's nodes as text that parses to the same meaning."""

from decimal import Decimal

from dsio.filters.arrow_expression import Translation
from dsio.filters.constants import Constant, Time, spell_time
from dsio.filters.tree import And, Column, Comparison, Like, Literal, Membership, Node, Not, NullTest, Or


class NotInTheLanguage(Exception):
    """The filter has a part that only a pyarrow expression can say."""


def spell(condition: Node) -> str:
    """Return the text of a condition that was given as tuples or as a pyarrow expression."""
    match condition:
        case Translation():
            return spell(condition.meaning)
        case And() | Or():
            joint = " and " if isinstance(condition, And) else " or "
            return joint.join(f"({spell(inner)})" for inner in condition.conditions)
        case Not():
            return f"not ({spell(condition.condition)})"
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
            return f"{_column(condition.operand)} {'not ' * condition.negated}like {pattern}"
        case Membership():
            return _membership(condition)
    raise NotInTheLanguage


def _membership(condition: Membership) -> str:
    column = _column(condition.operand)
    if not condition.values:
        return f"{column} {'=' if condition.negated else '!='} ({column})"
    # A list holds numbers or quoted texts, so NaN, the infinities and timestamps are compared one by one.
    texts = list(map(_constant, condition.constants))
    is_listed = [
        not isinstance(value, Time) and (not isinstance(value, Decimal) or value.is_finite())
        for value in condition.constants
    ]
    listed = [text for text, fits in zip(texts, is_listed, strict=True) if fits]
    if len(listed) == len(texts):
        return f"{column} {'not ' * condition.negated}in ({', '.join(listed)})"
    parts = [f"{column} = {text}" for text, fits in zip(texts, is_listed, strict=True) if not fits]
    parts += [f"{column} in ({', '.join(listed)})"] if listed else []
    return f"{'not ' * condition.negated}({' or '.join(parts)})"


def _quoted(text: str, quote: str) -> str:
    return quote + text.replace(quote, quote * 2) + quote


def _column(node: Node) -> str:
    node = node.meaning if isinstance(node, Translation) else node
    if not isinstance(node, Column):
        raise NotInTheLanguage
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
            return (
                "timestamp " * (value.kind == "timestamp" and not value.nanoseconds % 1000) + f"'{spell_time(value)}'"
            )
        case Decimal() if not value.is_finite():
            return f"'{float(value)}'"
    return str(value)
