"""Filter text, parsed into a tree. Nothing in it is ever run."""

import re
from typing import Any, cast

import pyarrow as pa
from lark import Lark, Token, Transformer, UnexpectedInput, v_args

from dsio.errors import OptionError
from dsio.filters.tree import And, Column, Literal, Membership, Node, NullTest, Or, compare

# The lexer tries only the terminals that may come next. So no word is reserved: `in in (and, or)` is a filter.
_GRAMMAR = r"""
?any_of: all_of (_OR all_of)*
?all_of: condition (_AND condition)*
?condition: column SIGN literal     -> comparison
          | column [NOT] _IN values -> membership
          | column _IS [NOT] _NULL  -> null_test
values: "(" literal ("," literal)* ")"
      | "[" literal ("," literal)* "]"
column: WORD | QUOTED
literal: WORD | QUOTED

SIGN: "==" | "!=" | "<=" | ">=" | "=" | "<" | ">"
QUOTED: /"[^"]*"|'[^']*'|`[^`]*`/
WORD: /<letter>+/
_OR: /or(?!<letter>)/i
_AND: /and(?!<letter>)/i
NOT: /not(?!<letter>)/i
_IN: /in(?!<letter>)/i
_IS: /is(?!<letter>)/i
_NULL: /null(?!<letter>)/i

%ignore /\s+/
""".replace("<letter>", r"""[^\s=!<>,()\[\]"'`]""")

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


@v_args(inline=True)
class _Builder(Transformer[Token, Node]):
    """One method for each rule of the grammar."""

    def any_of(self, *conditions: Node) -> Node:
        return Or(conditions)

    def all_of(self, *conditions: Node) -> Node:
        return And(conditions)

    def comparison(self, left: Node, sign: Token, right: Node) -> Node:
        return compare(left, str(sign), right)

    def membership(self, operand: Node, negation: Token | None, values: pa.Array) -> Node:
        return Membership(operand, values, negated=negation is not None)

    def null_test(self, operand: Node, negation: Token | None) -> Node:
        return NullTest(operand, negated=negation is not None)

    def values(self, *literals: Literal) -> pa.Array:
        return pa.array([literal.value for literal in literals])

    def column(self, token: Token) -> Node:
        return Column((_text(token),))

    def literal(self, token: Token) -> Node:
        return Literal(_value(token))


_PARSER = Lark(_GRAMMAR, start="any_of", parser="lalr", lexer="contextual", transformer=_Builder())


def parse(text: str) -> Node:
    """The tree of a filter such as `score > 0.5 and lang in (en, fr)`."""
    try:
        return cast(Node, _PARSER.parse(text))
    except UnexpectedInput:
        raise OptionError(
            f"cannot read the filter {text!r}; write it like 'score > 0.5', 'lang in (en, fr)' or "
            "'note is not null', joined by 'and' or 'or'"
        ) from None
