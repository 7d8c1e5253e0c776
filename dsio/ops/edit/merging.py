"""Merges a table's values into the stored values. What the table omits is kept, at any depth of structs."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from dsio.ops.edit.keys import columns_containing
from dsio.ops.edit.typing_rules import fitted
from dsio.schema import columnar, types
from dsio.schema.columnar import Mask
from dsio.schema.types import NULL, Columns, Feature, File, Json
from dsio.values.conform import concatenate
from dsio.values.decode import UNDECODED, decoder
from dsio.values.encode import encode
from dsio.values.infer import infer


class Typed(NamedTuple):
    values: pa.Array
    feature: Feature


# Takes a field's dotted path and its values, and marks the rows that the table sets: not null, or explicitly null.
IsGiven: TypeAlias = Callable[[str, pa.Array], Mask]


def _fields(struct: Typed) -> dict[str, Typed]:
    assert isinstance(struct.feature, dict)
    return {name: Typed(values, struct.feature[name]) for name, values in columnar.fields_of(struct.values).items()}


def _struct(fields: dict[str, Typed], is_null: Mask) -> Typed:
    values = columnar.make_structs({name: field.values for name, field in fields.items()})
    if is_null.any():  # `take` also clears the fields, so that no erased value remains under a null
        values = values.take(pa.array(np.arange(len(is_null)), mask=is_null))
    return Typed(values, {name: field.feature for name, field in fields.items()})


def _is_null(column: Typed) -> Mask:
    return columnar.to_mask(column.values.is_null())


def _as_given(new: Typed, path: str, is_given: IsGiven) -> list[Any]:
    """Return the values as Python objects. Each dict has only the keys that the table gave."""
    if not isinstance(new.feature, dict):
        return decoder(new.feature, UNDECODED)(new.values)
    fields = {
        name: (_as_given(field, f"{path}.{name}", is_given), is_given(f"{path}.{name}", field.values))
        for name, field in _fields(new).items()
    }
    return [
        None if is_null else {name: values[row] for name, (values, given) in fields.items() if given[row]}
        for row, is_null in enumerate(_is_null(new))
    ]


def _overlaid(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {name: _overlaid(old.get(name), value) for name, value in new.items()}
    return new


def _merged_as_json(old: Typed, new: Typed, given: Mask, path: str, is_given: IsGiven) -> Typed:
    """Merge the values one by one, for dicts on either side that have no common struct type."""
    triples = zip(decoder(old.feature, UNDECODED)(old.values), _as_given(new, path, is_given), given, strict=True)
    values = [_overlaid(before, after) if has_value else before for before, after, has_value in triples]
    found = old.feature if isinstance(old.feature, Json) and not old.feature.only_empty else infer(values, path)
    return Typed(*fitted(encode(values, found), found, old.feature))


def merged(old: Typed, new: Typed, given: Mask, path: str, is_given: IsGiven) -> Typed:
    """Overlay `new` on `old` in the `given` rows, merging structs field by field. `path` is the name in the table."""
    if not given.any():
        return old
    if isinstance(old.feature, dict) and isinstance(new.feature, dict):
        fields, has_struct = _fields(old), given & ~_is_null(new)
        for name, field in _fields(new).items():
            before, inner = fields.get(name, Typed(pa.nulls(len(given)), NULL)), f"{path}.{name}"
            fields[name] = merged(before, field, has_struct & is_given(inner, field.values), inner, is_given)
        stays_null = np.all([_is_null(old), *map(_is_null, fields.values())], axis=0)  # it gains no value
        return _struct(fields, stays_null | (given & _is_null(new)))
    are_dicts = isinstance(old.feature, dict | Json) and isinstance(new.feature, dict | Json)
    if are_dicts and not types.contains(new.feature, File):
        return _merged_as_json(old, new, given, path, is_given)
    new = Typed(*fitted(new.values, new.feature, old.feature))
    if given.all():
        return new
    both, feature = concatenate([old, new], path)
    return Typed(both.take(np.arange(len(given)) + given * len(given)), feature)


def column_set_by(path: str, stored: Columns) -> str:
    """Return the stored column that the table's column `path` updates: `a` for `a.b` if `a` is a struct or JSON."""
    if path not in stored:
        for name in columns_containing([path], stored):
            if isinstance(stored[name], dict | Json):
                return name
    return path


def _nested(columns: dict[str, Typed], path: str, stored: Feature, is_given: IsGiven, masks: dict[str, Mask]) -> Typed:
    """Combine columns whose names are paths below `path` into one struct. Add each part's given rows to `masks`."""
    known, groups = stored if isinstance(stored, dict) else {}, defaultdict[str, dict[str, Typed]](dict)
    for column_path, column in columns.items():
        name = column_set_by(column_path.removeprefix(f"{path}."), known)
        groups[name if name in known else name.partition(".")[0]][column_path] = column
    fields = {}
    for name, group in groups.items():
        if (inner := f"{path}.{name}") in group:
            fields[name], masks[inner] = group[inner], is_given(inner, group[inner].values)
        else:
            fields[name] = _nested(group, inner, known.get(name, NULL), is_given, masks)
    masks[path] = np.any([masks[f"{path}.{name}"] for name in fields], axis=0)
    return _struct(fields, ~masks[path])


def merged_fields(old: Typed, columns: dict[str, Typed], path: str, is_given: IsGiven) -> tuple[Typed, Mask]:
    """Merge dotted columns of one depth, such as `path.a`, into `old`. Return the result and the rows that were set."""
    masks: dict[str, Mask] = {}
    new = _nested(columns, path, old.feature, is_given, masks)

    def is_part_given(part: str, values: pa.Array) -> Mask:
        return masks[part] if part in masks else is_given(part, values)

    return merged(old, new, masks[path], path, is_part_given), masks[path]
