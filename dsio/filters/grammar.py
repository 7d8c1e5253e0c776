"""Filter text, parsed into a tree. Nothing in it is ever run."""

import re
from collections.abc import Callable
from typing import Any

import pyarrow as pa
from lark import Lark, Token, Transformer, UnexpectedInput, v_args
from lark.exceptions import VisitError

from dsio.errors import OptionError
from dsio.filters.tree import LENGTH_OF, And, Arithmetic, Column, Like, Literal, Membership, Node, NullTest, Or, compare

IsColumn = Callable[[str], bool]

# The lexer tries only the terminals that may come next. So no word is reserved: `in in (and, or)` is a filter.
_LETTER = r"""[^\s=!<>,()\[\]"'`]"""
_QUOTED = r""""[^"]*"|'[^']*'|`[^`]*`"""
_GRAMMAR = r"""
?any_of: all_of (_OR all_of)*
?all_of: condition (_AND condition)*
?condition: sum SIGN sum              -> comparison
          | sum [NOT] _IN values      -> membership
          | sum [NOT] _LIKE name      -> like
          | sum _IS [NOT] _NULL       -> null_test
          | "(" any_of ")"
?sum: product | sum ADDS product      -> arithmetic
?product: operand | product TIMES operand -> arithmetic
?operand: name
        | _LEN name ")"               -> length
        | "(" sum ")"                 -> value
values: "(" name ("," name)* ")"
      | "[" name ("," name)* "]"
?name: WORD | QUOTED

SIGN: "==" | "!=" | "<=" | ">=" | "=" | "<" | ">"
ADDS: "+" | "-"
TIMES: "*" | "/"
QUOTED: /<quoted>/
WORD: /<letter>+/
_LEN.2: /len\s*\(/i
_OR: /or(?!<letter>)/i
_AND: /and(?!<letter>)/i
NOT: /not(?!<letter>)/i
_IN: /in(?!<letter>)/i
_IS: /is(?!<letter>)/i
_LIKE: /like(?!<letter>)/i
_NULL: /null(?!<letter>)/i

%ignore /\s+/
""".replace("<letter>", _LETTER).replace("<quoted>", _QUOTED)

_TOKEN = re.compile(f"{_QUOTED}|({_LETTER}+)")
_OPERATOR = re.compile(r"([-+*/])")
_INTEGER = re.compile(r"-?(0|[1-9]\d*)")  # `007` is text, as it is in a CSV file
_FLOAT = re.compile(r"-?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}


def _text(token: Token) -> str:
    return token[1:-1] if token.type == "QUOTED" else str(token)


def _value(token: Token) -> Any:
    if _INTEGER.fullmatch(token):
        return int(token)
    if _FLOAT.fullmatch(token):
        return float(token)
    return _CONSTANTS.get(token.lower(), _text(token))


def _is_number(word: str) -> bool:
    return bool(_FLOAT.fullmatch(word))


@v_args(inline=True)
class _Builder(Transformer[Token, Node]):
    """One method for each rule of the grammar. A name stays a token until its place says what it is."""

    def __init__(self, is_column: IsColumn) -> None:
        super().__init__()
        self._is_column = is_column

    def any_of(self, *conditions: Node) -> Node:
        return Or(conditions)

    def all_of(self, *conditions: Node) -> Node:
        return And(conditions)

    def value(self, operand: Token | Node) -> Node:
        """In a calculation, a name is a number or a column."""
        if isinstance(operand, Node):
            return operand
        return Literal(_value(operand)) if _is_number(operand) else Column((_text(operand),))

    def _subject(self, operand: Token | Node) -> Node:
        return operand if isinstance(operand, Node) else Column((_text(operand),))

    def comparison(self, left: Token | Node, sign: Token, right: Token | Node) -> Node:
        if isinstance(right, Token):
            is_text = isinstance(_value(right), str) and right[0] not in "'\""
            right = Column((_text(right),)) if is_text and self._is_column(_text(right)) else Literal(_value(right))
        if isinstance(left, Token) and _is_number(left) and not (isinstance(right, Literal) or self._is_column(left)):
            left = Literal(_value(left))
        return compare(self._subject(left), str(sign), right)

    def arithmetic(self, left: Token | Node, sign: Token, right: Token | Node) -> Node:
        return Arithmetic(self.value(left), str(sign), self.value(right))

    def length(self, name: Token) -> Node:
        return Column((LENGTH_OF + _text(name),))

    def membership(self, operand: Token | Node, negation: Token | None, values: pa.Array) -> Node:
        return Membership(self._subject(operand), values, negated=negation is not None)

    def like(self, operand: Token | Node, negation: Token | None, pattern: Token) -> Node:
        return Like(self._subject(operand), _text(pattern), negated=negation is not None)

    def null_test(self, operand: Token | Node, negation: Token | None) -> Node:
        return NullTest(self._subject(operand), negated=negation is not None)

    def values(self, *names: Token) -> pa.Array:
        return pa.array(list(map(_value, names)))


_PARSER = Lark(_GRAMMAR, start="any_of", parser="lalr", lexer="contextual")


def _spaced(word: str, is_column: IsColumn) -> str:
    """`width/height` is a calculation, unless it is a column or its parts are none."""
    parts = [part for part in _OPERATOR.split(word)[::2] if part and not _is_number(part)]
    if is_column(word) or not parts or not all(map(is_column, parts)):
        return word
    return _OPERATOR.sub(r" \1 ", word)


def parse(text: str, is_column: IsColumn = lambda name: False) -> Node:
    """The tree of a filter such as `score > 0.5 and lang in (en, fr)`. A word on the right is text, or a column."""
    spaced = _TOKEN.sub(lambda it: _spaced(it[1], is_column) if it[1] else it[0], text)
    try:
        return _Builder(is_column).transform(_PARSER.parse(spaced))
    except VisitError as error:
        raise error.orig_exc from None
    except UnexpectedInput:
        raise OptionError(
            f"cannot read the filter {text!r}; write it like 'score > 0.5', 'width / height < 3', 'len(text) > 9', "
            "'lang in (en, fr)', 'name like cat%' or 'note is not null', joined by 'and' or 'or'"
        ) from None
