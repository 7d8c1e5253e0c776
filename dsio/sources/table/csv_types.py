"""Typing CSV columns. A column that is not all numbers, or all booleans, keeps its text."""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio.features import types
from dsio.features.columnar import to_mask
from dsio.features.foreign import with_evidence
from dsio.features.merge import family, is_number
from dsio.features.types import NULL, STRING, Value
from dsio.sources.batch import Fault, Faults
from dsio.sources.interface import ReadContext
from dsio.sources.parsing.text_values import as_booleans, as_declared, as_floats, as_integers

NO_VALUE = ["NA", "N/A", "n/a", "#N/A", "null", "NULL", "None"]
_THOUSANDS = r"^-?[1-9][0-9]{0,2}\.[0-9]{3}$"
_PLAIN_DIGITS = r"^[-+]?[0-9]+(\.[0-9]+)?$"
_LIKE_A_NUMBER = r"^[-(\x{2212}]?\p{Nd}[\p{Nd}.,'\x{a0}\x{202f}\x{ff0e}]*[-)%]?$"
_VALUES_JUDGED = 1000


def _any(flags: pa.Array) -> bool:
    return bool(pc.any(flags).as_py())


def _without(text: pa.Array, values: list[str]) -> pa.Array:
    is_listed = pc.is_in(text, pa.array(values))
    return pc.if_else(is_listed, pa.scalar(None, pa.string()), text) if _any(is_listed) else text


class CsvTypes:
    def __init__(self, reading: ReadContext, has_decimal_commas: bool) -> None:
        self._columns, self._notes, self._streaming = reading.columns, reading.notes, reading.streaming
        self._has_decimal_commas = has_decimal_commas
        self._marks: defaultdict[str, set[str]] = defaultdict(set)  # what only the whole column can explain

    def _pointed(self, name: str, text: pa.Array) -> pa.Array:
        """With decimal points, noting how the numbers were spelt."""
        if not self._has_decimal_commas:
            return text
        dotted = text.filter(pc.match_substring(text, "."))
        is_grouped = pc.match_substring_regex(dotted, _THOUSANDS)
        spellings = {"comma": pc.match_substring(text, ","), "thousands": is_grouped, "point": pc.invert(is_grouped)}
        self._marks[name] |= {spelling for spelling, flags in spellings.items() if _any(flags)}
        return pc.replace_substring(text, ",", ".")

    def _parsed(self, name: str, text: pa.Array) -> pa.Array | None:
        values = _without(pc.utf8_trim_whitespace(text), ["", *NO_VALUE])
        if values.null_count == len(values):
            self._marks[name] |= {"no value"} if text.null_count < len(text) else set()
            return pa.nulls(len(text))
        for parse in (as_integers, as_booleans, lambda text: as_floats(self._pointed(name, text))):
            if (parsed := parse(values)) is not None:
                return parsed
        self._warn_if_nearly_numbers(name, values.drop_null()[:_VALUES_JUDGED])
        return None

    def _warn_if_nearly_numbers(self, name: str, values: pa.Array) -> None:
        odd = values.filter(pc.invert(pc.match_substring_regex(values, _PLAIN_DIGITS)))
        if len(odd) and 2 * to_mask(pc.match_substring_regex(values, _LIKE_A_NUMBER)).sum() > len(values):
            message = (
                f"column {name!r} is mostly numbers but is kept as text, because of values like {odd[0].as_py()!r:.40}"
            )
            self._notes.warn(f"nearly {name}", message)

    def column(self, name: str, text: pa.Array, faults: Faults) -> pa.Array:
        columns = self._columns
        if declared := columns.declared(name):
            if isinstance(declared, Value) and is_number(declared.dtype):
                text = _without(pc.utf8_trim_whitespace(text), ["", *NO_VALUE])
                if self._has_decimal_commas and "int" in declared.dtype:
                    for row in np.flatnonzero(to_mask(pc.match_substring_regex(text, _THOUSANDS))).tolist():
                        faults.setdefault(
                            row,
                            Fault(
                                "unclear number",
                                f"column {name!r}: the dot in {text[row]} may mark thousands or decimals",
                            ),
                        )
                text = pc.replace_substring(text, ",", ".") if self._has_decimal_commas else text
            return as_declared(columns, name, text, declared, faults)
        if not self._is_text(name) and (parsed := self._parsed(name, text)) is not None:
            found = with_evidence(parsed, Value(types.dtype_name(parsed.type), from_text=True))
            columns.widen(name, found)
            if self._streaming:
                self.settle()
            if not self._is_text(name):
                return columns.from_arrow(name, parsed, found, faults)
        return columns.from_arrow(name, text, STRING, faults)

    def _is_text(self, name: str) -> bool:
        feature = self._columns.current(name)
        return isinstance(feature, Value) and family(feature.dtype) == "string"

    def settle(self) -> None:
        """Once all rows are seen: make text of the columns whose meaning stays unclear."""
        for name, marks in self._marks.items():
            feature = self._columns.current(name)
            is_unclear = marks & {"point", "thousands"} and ("comma" in marks or "point" not in marks)
            if is_unclear and feature == Value("float64"):
                self._notes.warn(
                    f"unclear {name}",
                    f"column {name!r} is kept as text: in a file with ';', its dots may mark decimals or thousands. "
                    "If they mark decimals, make it float64 with --features",
                )
            if (is_unclear and feature == Value("float64")) or ("no value" in marks and feature == NULL):
                self._columns.widen(name, STRING)
