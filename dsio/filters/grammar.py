"""Parses filter text into a syntax tree. The text is never executed as code."""

import datetime
import re
from collections.abc import Callable
from typing import Any

from lark import Lark, Token, Transformer, UnexpectedInput, v_args
from lark.exceptions import VisitError

from dsio.errors import OptionError
from dsio.filters import tree
from dsio.filters.constants import NUMBER, WrittenNumber, format_time, parse_time
from dsio.filters.tree import Column, Literal, Node

IsColumn = Callable[[str], bool]

# The lexer tries only the terminals that may come next. So no word is reserved: `in in (and, or)` is a filter.
_LETTER = r"""[^\s=!<>,()\[\]"'`]"""
_QUOTED = r"""(?:"[^"]*")+|(?:'[^']*')+|(?:`[^`]*`)+"""  # A doubled quote is an escaped quote.
# A list is one token, since parsing its values one by one would be far slower.
_NAME = f"(?:{_QUOTED}|{_LETTER}+)"
_LIST = rf"\(\s*{_NAME}\s*(?:,\s*{_NAME}\s*)*\)|\[\s*{_NAME}\s*(?:,\s*{_NAME}\s*)*\]"
_AFTER_A_COLUMN = rf"\s*(?:[=!<>)]|[-+*\/]\s|(?:is|(?:not\s+)?(?:in|like|between))(?!{_LETTER}))"
_GRAMMAR = r"""
?any_of: all_of (_OR all_of)*
?all_of: condition (_AND condition)*
?condition: sum SIGN sum              -> comparison
          | sum [NOT] _IN LIST        -> membership
          | sum [NOT] _BETWEEN sum _AND sum -> between
          | sum [NOT] _LIKE name [_ESCAPE QUOTED] -> like
          | sum _IS [NOT] _NULL       -> null_test
          | _NEGATE condition         -> negation
          | "(" any_of ")"
?sum: product | sum ADDS product      -> arithmetic
?product: operand | product TIMES operand -> arithmetic
?operand: name
        | _LEN name ")"               -> length
        | "(" sum ")"                 -> value
        | TIME                        -> time
?name: WORD | QUOTED

SIGN: "==" | "!=" | "<>" | "<=" | ">=" | "=" | "<" | ">"
ADDS: "+" | "-"
TIMES: "*" | "/"
QUOTED: /<quoted>/
LIST: /<list>/
WORD: /<letter>+/
TIME.2: /(date|timestamp)\s*'[^']*'/i
_NEGATE.2: /not(?!<letter>)(?!<after a column>)/i
_ESCAPE: /escape(?!<letter>)/i
_LEN.2: /len\s*\(/i
_OR: /or(?!<letter>)/i
_AND: /and(?!<letter>)/i
NOT: /not(?!<letter>)/i
_IN: /in(?!<letter>)/i
_BETWEEN: /between(?!<letter>)/i
_IS: /is(?!<letter>)/i
_LIKE: /like(?!<letter>)/i
_NULL: /null(?!<letter>)/i

%ignore /\s+/
"""
_PIECES = {"letter": _LETTER, "quoted": _QUOTED, "list": _LIST, "after a column": _AFTER_A_COLUMN}

_TOKEN = re.compile(rf"{_QUOTED}|(?i:in)\s*(?:{_LIST})|({_LETTER}+)")
_OPERATOR = re.compile(r"([-+*/])")
_INTEGER = re.compile(r"-?(0|[1-9]\d*)")
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_is_number = NUMBER.fullmatch


def _unquote(word: str) -> str:
    return word[1:-1].replace(word[0] * 2, word[0]) if word[0] in "'\"`" else str(word)


def _value(word: str) -> Any:
    if _INTEGER.fullmatch(word):
        return int(word)
    if _is_number(word):
        return WrittenNumber(str(word))
    return _CONSTANTS.get(word.lower(), _unquote(word))


def _with_backslashes(pattern: str, escape: str | None) -> str:
    """Rewrite a `like` pattern so that its escape character is the backslash."""
    if escape is None:
        if "\\" in pattern:
            raise OptionError(
                f"the pattern '{pattern}' has a backslash, which may be an escape or an ordinary character. "
                "Add escape '\\' after the pattern for the first meaning, or escape '' for the second"
            )
        return pattern
    if len(escape) > 1:
        raise OptionError(f"escape takes one character, not {escape!r}")
    result, characters = [], iter(pattern)
    for character in characters:
        is_escaped = character == escape
        meant = next(characters, None) if is_escaped else character
        if meant is None:
            raise OptionError(f"the pattern '{pattern}' ends with its escape character")
        result.append(f"\\{meant}" if is_escaped or meant == "\\" else meant)
    return "".join(result)


@v_args(inline=True)
class _Builder(Transformer[Token, Node]):
    """Builds nodes, with one method per grammar rule. A name stays a token until its position gives its meaning."""

    def __init__(self, is_column: IsColumn) -> None:
        super().__init__()
        self._is_column = is_column

    def any_of(self, *conditions: Node) -> Node:
        return tree.Or(conditions)

    def all_of(self, *conditions: Node) -> Node:
        return tree.And(conditions)

    def value(self, operand: Token | Node) -> Node:
        """Return the node for an operand of arithmetic, where a name is either a number or a column."""
        if isinstance(operand, Node):
            return operand
        return Literal(_value(operand)) if _is_number(operand) else Column((_unquote(operand),))

    def _left_operand(self, operand: Token | Node) -> Node:
        return operand if isinstance(operand, Node) else Column((_unquote(operand),))

    def negation(self, condition: Node) -> Node:
        return tree.Not(condition)

    def _right_operand(self, word: Token) -> Node:
        value = _value(word)
        if not isinstance(value, str) or word[0] == "'":
            return Literal(value)
        return Column((value,)) if word[0] != '"' and self._is_column(value) else Literal(value, str(word))

    def comparison(self, left: Token | Node, sign: str, right: Token | Node) -> Node:
        right = self._right_operand(right) if isinstance(right, Token) else right
        if isinstance(left, Token) and _is_number(left) and not (isinstance(right, Literal) or self._is_column(left)):
            left = Literal(_value(left))
        if isinstance(left, Token) and left[0] == "'" and right.paths():
            raise OptionError(
                f"the filter begins a comparison with {left}, which may be text or a column. "
                f"Put the text on the right, or write `{_unquote(left)}` for the column"
            )
        return tree.Comparison(self._left_operand(left), "!=" if sign == "<>" else str(sign), right)

    def between(self, operand: Token | Node, negation: Token | None, low: Token | Node, high: Token | Node) -> Node:
        within = tree.And((self.comparison(operand, ">=", low), self.comparison(operand, "<=", high)))
        return within if negation is None else tree.Not(within)

    def time(self, token: Token) -> Node:
        kind, text, _ = token.split("'")
        time = parse_time(text, "timestamp")
        if time is None or time.nanoseconds % 1000:
            raise OptionError(f"cannot read {token}; write it like date '2024-01-31' or timestamp '2024-01-31 12:00'")
        value = datetime.datetime.fromisoformat(format_time(time))
        return Literal(datetime.date(*map(int, re.findall(r"\d+", text)[:3])) if kind[0] in "dD" else value)

    def arithmetic(self, left: Token | Node, sign: Token, right: Token | Node) -> Node:
        return tree.Arithmetic(self.value(left), str(sign), self.value(right))

    def length(self, name: Token) -> Node:
        return tree.Length(Column((_unquote(name),)))

    def membership(self, operand: Token | Node, negation: Token | None, listed: Token) -> Node:
        names = re.findall(_NAME, listed)
        values = tuple(map(_value, names))
        words = (value for name, value in zip(names, values, strict=True) if isinstance(value, str) and name[0] != "'")
        return tree.Membership(self._left_operand(operand), values, negation is not None, frozenset(words))

    def like(self, operand: Token | Node, negation: Token | None, pattern: Token, escape: Token | None) -> Node:
        if pattern[0] != "'" and self._is_column(_unquote(pattern)):
            raise OptionError(
                f"the pattern {pattern} is also a column, and like takes only a fixed pattern. "
                f"Write '{_unquote(pattern)}' in single quotes for the text, or compare with the column by ="
            )
        escaped = _with_backslashes(_unquote(pattern), escape and _unquote(escape))
        matches = tree.Like(self._left_operand(operand), escaped)
        return matches if negation is None else tree.Not(matches)

    def null_test(self, operand: Token | Node, negation: Token | None) -> Node:
        return tree.NullTest(self._left_operand(operand), negated=negation is not None)


_PARSER = Lark(
    re.sub("<([a-z ]+)>", lambda piece: _PIECES[piece[1]], _GRAMMAR), start="any_of", parser="lalr", lexer="contextual"
)


def _spaced(word: str, is_column: IsColumn) -> str:
    """Put spaces around the operators in `width/height`, if its parts are columns and the whole word is not."""
    parts = [part for part in _OPERATOR.split(word)[::2] if part and not _is_number(part)]
    if is_column(word) or not parts or not all(map(is_column, parts)):
        return word
    return _OPERATOR.sub(r" \1 ", word)


def parse(text: str, is_column: IsColumn = lambda name: False) -> Node:
    """Parse a filter such as `score > 0.5 and lang = en`. A bare word like `en` is a string unless `is_column`."""
    spaced = _TOKEN.sub(lambda token: _spaced(token[1], is_column) if token[1] else token[0], text)
    try:
        return _Builder(is_column).transform(_PARSER.parse(spaced))
    except VisitError as error:
        raise error.orig_exc from None
    except UnexpectedInput:
        raise OptionError(
            f"cannot read the filter {text!r:.300}; write it like 'score > 0.5', 'width / height < 3', "
            "'len(text) > 9', 'lang in (en, fr)', 'name like cat%' or 'note is not null', "
            "joined by 'and', 'or' and 'not'"
        ) from None
