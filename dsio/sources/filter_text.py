"""`--filter` text, parsed into pyarrow's tuples. Nothing in it is ever run."""

import re
from typing import Any

from dsio.errors import OptionError

Condition = tuple[str, str, Any]

_TOKEN = re.compile(r"""\s*("[^"]*"|'[^']*'|`[^`]*`|==|!=|<=|>=|[=<>,()\[\]]|[^\s=!<>,()\[\]"'`]+)""")
_COMPARISONS = {"=", "==", "!=", "<", "<=", ">", ">="}
_CLOSERS = {"(": ")", "[": "]"}


def _is_word(token: str) -> bool:
    return bool(token) and token not in _COMPARISONS and token not in "(),[]"


def _unquoted(token: str) -> str:
    return token[1:-1] if token[0] in "\"'`" else token


def _value(token: str) -> Any:
    if re.fullmatch(r"-?(0|[1-9]\d*)", token):
        return int(token)
    if re.fullmatch(r"-?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?", token):
        return float(token)
    return {"true": True, "false": False, "null": None, "none": None}.get(token.lower(), _unquoted(token))


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = _TOKEN.findall(text)[::-1]
        if _TOKEN.sub("", text).strip():
            raise self._wrong()

    def _wrong(self) -> OptionError:
        return OptionError(
            f"cannot read the filter {self._text!r}; write it like 'score > 0.5', 'lang in (en, fr)' or "
            "'note is not null', joined by 'and' or 'or'"
        )

    def _accept(self, word: str) -> bool:
        found = bool(self._tokens) and self._tokens[-1].lower() == word
        if found:
            self._tokens.pop()
        return found

    def _word(self) -> str:
        if not (self._tokens and _is_word(self._tokens[-1])):
            raise self._wrong()
        return str(self._tokens.pop())

    def _values(self) -> list[Any]:
        closer = next((closer for opener, closer in _CLOSERS.items() if self._accept(opener)), None)
        values = [_value(self._word())]
        while self._accept(","):
            values.append(_value(self._word()))
        if closer is None or not self._accept(closer):
            raise self._wrong()
        return values

    def _condition(self) -> Condition:
        column = _unquoted(self._word())
        if self._accept("is"):
            operator = "!=" if self._accept("not") else "=="
            if self._accept("null"):
                return column, operator, None
        elif self._accept("in"):
            return column, "in", self._values()
        elif self._accept("not") and self._accept("in"):
            return column, "not in", self._values()
        elif self._tokens and self._tokens[-1] in _COMPARISONS:
            return column, self._tokens.pop(), _value(self._word())
        raise self._wrong()

    def alternatives(self) -> list[list[Condition]]:
        found = [[self._condition()]]
        while self._tokens:
            if self._accept("or"):
                found.append([])
            elif not self._accept("and"):
                raise self._wrong()
            found[-1].append(self._condition())
        return found


def parse(text: str) -> list[list[Condition]]:
    """Alternatives, each a list of conditions that must all hold."""
    return _Parser(text).alternatives()
