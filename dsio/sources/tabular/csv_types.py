"""Infers the types of CSV columns. A column that is not all numbers or all booleans stays text."""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio.batch import Fault, Faults
from dsio.schema import types
from dsio.schema.columnar import to_mask
from dsio.schema.foreign import with_evidence
from dsio.schema.merge import family, is_number
from dsio.schema.types import NULL, STRING, Value
from dsio.sources.interface import ReadContext
from dsio.sources.parsing.text_values import as_booleans, as_declared, as_floats, as_integers

NO_VALUE = ["NA", "N/A", "n/a", "#N/A", "null", "NULL", "None"]
_THOUSANDS = r"^-?[1-9][0-9]{0,2}\.[0-9]{3}$"
_PLAIN_DIGITS = r"^[-+]?[0-9]+(\.[0-9]+)?$"
_LIKE_A_NUMBER = r"^[-(\x{2212}]?\p{Nd}[\p{Nd}.,'\x{a0}\x{202f}\x{ff0e}]*[-)%]?$"
_SAMPLE_VALUES = 1000


def _any(flags: pa.Array) -> bool:
    return bool(pc.any(flags).as_py())


def _trimmed_or_null(text: pa.Array) -> pa.Array:
    text = pc.utf8_trim_whitespace(text)
    is_missing = pc.is_in(text, pa.array(["", *NO_VALUE]))
    return pc.if_else(is_missing, pa.scalar(None, pa.string()), text) if _any(is_missing) else text


class CsvTypes:
    def __init__(self, reading: ReadContext, has_decimal_commas: bool) -> None:
        self._builder, self._notes, self._streaming = reading.columns, reading.notes, reading.streaming
        self._has_decimal_commas = has_decimal_commas
        self._evidence: defaultdict[str, set[str]] = defaultdict(set)  # number formats and null words, by column

    def _with_decimal_points(self, name: str, text: pa.Array) -> pa.Array:
        """Replace decimal commas with points, and record which separators the column uses."""
        if not self._has_decimal_commas:
            return text
        dotted = text.filter(pc.match_substring(text, "."))
        is_grouped = pc.match_substring_regex(dotted, _THOUSANDS)
        spellings = {"comma": pc.match_substring(text, ","), "thousands": is_grouped, "point": pc.invert(is_grouped)}
        self._evidence[name] |= {spelling for spelling, flags in spellings.items() if _any(flags)}
        return pc.replace_substring(text, ",", ".")

    def _infer(self, name: str, text: pa.Array) -> pa.Array | None:
        values = _trimmed_or_null(text)
        if values.null_count == len(values):
            self._evidence[name] |= {"no value"} if text.null_count < len(text) else set()
            return pa.nulls(len(text))
        for parse in (as_integers, as_booleans, lambda text: as_floats(self._with_decimal_points(name, text))):
            if (parsed := parse(values)) is not None:
                return parsed
        self._warn_if_nearly_numbers(name, values.drop_null()[:_SAMPLE_VALUES])
        return None

    def _warn_if_nearly_numbers(self, name: str, values: pa.Array) -> None:
        unusual = values.filter(pc.invert(pc.match_substring_regex(values, _PLAIN_DIGITS)))
        if len(unusual) and 2 * to_mask(pc.match_substring_regex(values, _LIKE_A_NUMBER)).sum() > len(values):
            example = unusual[0].as_py()
            message = f"column {name!r} is mostly numbers but is kept as text, because of values like {example!r:.40}"
            self._notes.warn(f"nearly {name}", message)

    def parse(self, name: str, text: pa.Array, faults: Faults) -> pa.Array:
        """Convert a column's cells to its declared type, or else to the narrowest type that fits all cells so far."""
        if declared := self._builder.declared(name):
            if isinstance(declared, Value) and is_number(declared.dtype):
                text = _trimmed_or_null(text)
                if self._has_decimal_commas and "int" in declared.dtype:
                    for row in np.flatnonzero(to_mask(pc.match_substring_regex(text, _THOUSANDS))).tolist():
                        reason = f"column {name!r}: the dot in {text[row]} may mark thousands or decimals"
                        faults.setdefault(row, Fault("unclear number", reason))
                text = pc.replace_substring(text, ",", ".") if self._has_decimal_commas else text
            return as_declared(self._builder, name, text, declared, faults)
        if not self._is_text(name) and (parsed := self._infer(name, text)) is not None:
            found = with_evidence(parsed, Value(types.dtype_name(parsed.type), from_text=True))
            self._builder.widen(name, found)
            if self._streaming:
                self.finalize_types()
            if not self._is_text(name):
                return self._builder.from_arrow(name, parsed, found, faults)
        return self._builder.from_arrow(name, text, STRING, faults)

    def _is_text(self, name: str) -> bool:
        feature = self._builder.current(name)
        return isinstance(feature, Value) and family(feature.dtype) == "string"

    def finalize_types(self) -> None:
        """Retype as text the columns whose dots may mark thousands or decimals, and those with only words like NA."""
        for name, evidence in self._evidence.items():
            feature = self._builder.current(name)
            is_unclear = evidence & {"point", "thousands"} and ("comma" in evidence or "point" not in evidence)
            if is_unclear and feature == Value("float64"):
                self._notes.warn(
                    f"unclear {name}",
                    f"column {name!r} is kept as text: in a file with ';', its dots may mark decimals or thousands. "
                    "If they mark decimals, make it float64 with --features",
                )
                self._builder.widen(name, STRING)
            elif "no value" in evidence and feature == NULL:
                self._builder.widen(name, STRING)
