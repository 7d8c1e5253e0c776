"""Walking through a JSON text that is too large to hold, one value at a time.

Each value goes through Python's own decoder, so it is what `json.loads` gives, and its place is known.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from dsio import limits
from dsio.errors import SourceError

_BLOCK_CHARACTERS = 2**19
_FIRST_ITEM = re.compile(r"\[\s*(\S)")
_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()


class JsonStream:
    """Reads the JSON in the open file `text` one value at a time. Error messages call the file `name`."""

    def __init__(self, text: TextIO, name: str) -> None:
        self._text, self._name = text, name
        self._held, self._at = "", 0
        self._blocks: list[tuple[int, int]] = []  # where each starts in what is held, and the file's `tell()` there

    def _read_more(self) -> bool:
        token = self._text.tell()
        block = self._text.read(max(_BLOCK_CHARACTERS, len(self._held) - self._at))
        later = [(start - self._at, it) for start, it in self._blocks if start > self._at]
        current = [(start - self._at, it) for start, it in self._blocks if start <= self._at][-1:]
        self._held, self._at = self._held[self._at :], 0
        self._blocks = [*current, *later, (len(self._held), token)]
        self._held += block
        return bool(block)

    def tell(self) -> str:
        """For `seek`."""
        start, token = [block for block in self._blocks if block[0] <= self._at][-1]
        return f"{token}+{self._at - start}"

    def seek(self, place: str) -> None:
        token, _, characters = place.partition("+")
        self._text.seek(int(token))
        self._text.read(int(characters))
        self._held, self._at, self._blocks = "", 0, []
        self._read_more()

    def _damaged(self, why: str, at: int) -> SourceError:
        near = self._held[max(0, at - 30) : at + 30]
        return SourceError(f"{self._name} is not valid JSON, or is cut: {why}, near {near!r}")

    def peek(self) -> str:
        """The next character that is not white space; "" at the end."""
        while True:
            space = _SPACE.match(self._held, self._at)
            assert space
            self._at = space.end()
            if self._at < len(self._held) or not self._read_more():
                return self._held[self._at : self._at + 1]

    def is_at_objects(self) -> bool:
        """Whether an array comes next, whose first item is an object."""
        if self.peek() != "[":
            return False
        while not (first := _FIRST_ITEM.match(self._held, self._at)):
            if not self._read_more():
                return False
        return first[1] == "{"

    def take(self, wanted: str) -> str:
        """One of these characters."""
        found = self.peek()
        if not found or found not in wanted:
            raise self._damaged(f"expected {' or '.join(wanted)}", self._at)
        self._at += 1
        return found

    def value(self) -> tuple[Any, str]:
        """The next value, and its text."""
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._held, self._at)
                is_cut_number = isinstance(value, int | float) and len(self._held) - end <= len("e+")
                if is_cut_number and self._read_more():
                    continue
                value, end = _DECODER.raw_decode(self._held, self._at) if is_cut_number else (value, end)
                text, self._at = self._held[self._at : end], end
                return value, text
            except RecursionError:
                raise self._damaged("it is nested too deeply", self._at) from None
            except ValueError as error:
                place = getattr(error, "pos", self._at) - self._at
                if len(self._held) - self._at > limits.LINE_CHARACTERS:
                    why = f"{getattr(error, 'msg', error)}, or a value has over {limits.LINE_CHARACTERS:,} characters"
                    raise self._damaged(why, self._at + place) from None
                if not self._read_more():
                    raise self._damaged(str(getattr(error, "msg", error)), place) from None

    def items(self, is_begun: bool = False) -> Iterator[tuple[Any, str]]:
        """Of the array that comes next. One that `is_begun` stands after an item."""
        if not is_begun:
            self.take("[")
            if self.peek() == "]":
                self.take("]")
                return
            yield self.value()
        while self.take(",]") == ",":
            yield self.value()

    def keys(self) -> Iterator[str]:
        """Of the object that comes next. After each, the caller reads or skips its value."""
        self.take("{")
        if self.peek() == "}":
            self.take("}")
            return
        while True:
            key = str(self.value()[0])
            self.take(":")
            yield key
            if self.take(",}") == "}":
                return

    def skip(self) -> None:
        """The next value, which may be a long array."""
        if self.peek() == "[":
            for _ in self.items():
                pass
        else:
            self.value()

    def check_ended(self) -> None:
        if self.peek():
            raise self._damaged("more follows its end", self._at)
