"""Tells the media paths that the user's code made from those that it only passed on from its input.

dsio opens the first kind wherever they lead. The second kind are data, so the source's rules still apply to them.

Before a map or a custom step gets a batch, `with_data_strings` notes the batch's strings in `Batch.data_strings`.
Afterwards, `with_own_paths` adds each returned media path that is not among them to `Batch.trusted_paths`. Both sets
are lazy, so they cost nothing unless a row refers to a file outside the source.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from dsio.batch import Batch, StringSets
from dsio.media import segments
from dsio.media.encoded import StoredMedia
from dsio.schema import columnar, json_text, types
from dsio.schema.types import Columns, Feature, File, Json, List
from dsio.steps.media import MediaStore
from dsio.storage import urls
from dsio.values.decode import UNDECODED, decoder
from dsio.values.lazy_set import LazySet


def _without_segment(path: str) -> str:
    return segments.split(path)[0]


def _strings_in_value(value: Any) -> Iterator[str]:
    """Yield the strings in a Python value at any depth, including keys, and media paths that were given as strings."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, StoredMedia):
        yield from _strings_in_value(value.given_as)
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings_in_value(item)


def _field_names(feature: Feature) -> Iterator[str]:
    if isinstance(feature, List):
        yield from _field_names(feature.feature)
    elif isinstance(feature, dict):
        for name, inner in feature.items():
            yield name
            yield from _field_names(inner)


def _strings_in_batch(batch: Batch, only_media: bool) -> Iterator[str]:
    """Yield the paths of a batch's media and, unless `only_media`, all its other strings at any depth."""
    if not only_media:
        yield from _field_names(batch.features)  # They may be the keys of a JSON object.
    for name, feature in batch.features.items():
        for leaf, kind, _ in columnar.leaves(batch.columns[name], feature):
            values = columnar.fields_of(leaf)["path"] if isinstance(kind, File) else leaf
            if columnar.is_text(values.type) and (isinstance(kind, File) or not only_media):
                strings = values.drop_null().unique().to_pylist()
                yield from _strings_in_value(list(map(json_text.load, strings))) if isinstance(kind, Json) else strings


def _frozen(batch: Batch) -> Batch:
    """Return a copy for a lazy set to read later, because a step may change a batch's dicts in place."""
    return replace(batch, columns=dict(batch.columns), features=dict(batch.features))


def with_data_strings(batch: Batch) -> Batch:
    """Return the batch to give to the user's code, with a note of the strings that came from the data.

    After earlier code, any new text is that code's own. Only media paths are added then, which dsio has normalized.
    """
    given, follows_code = _frozen(batch), bool(batch.data_strings)
    strings = LazySet(lambda: map(_without_segment, _strings_in_batch(given, only_media=follows_code)))
    return replace(batch, data_strings=(*batch.data_strings, strings))


def _joined(groups: Iterable[StringSets]) -> StringSets:
    """Return each set of these groups once."""
    return tuple({id(strings): strings for group in groups for strings in group}.values())


def _is_data(text: str, data_strings: StringSets) -> bool:
    """Return whether the data has this string. To cut another segment from a file does not make its path one's own."""
    file = _without_segment(text)
    return any(file in strings for strings in data_strings)


def passed_on(value: Any, inputs: Iterable[Batch]) -> list[str]:
    """Return the strings that a value has from the data of these batches, in the form of `Batch.data_strings`."""
    data_strings = _joined(batch.data_strings for batch in inputs)
    return sorted({_without_segment(text) for text in _strings_in_value(value) if _is_data(text, data_strings)})


def _media_values(value: Any, field: str, media_fields: Collection[str]) -> Iterator[Any]:
    """Yield the parts of a value that lie in `media_fields`. `field` is the dotted name of the value itself."""
    if isinstance(value, list):
        for item in value:
            yield from _media_values(item, field, media_fields)
    elif field in media_fields:
        yield value
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _media_values(item, f"{field}.{name}", media_fields)


def _own_path(value: Any, data_strings: StringSets) -> str | None:
    """Return the path of a media value, or None if it has bytes, or if the code gave it as a string of the data."""
    if isinstance(value, Mapping):
        value = value.get("path") if value.get("bytes") is None else None
    if isinstance(value, StoredMedia):
        path, text = value.path if value.data is None else None, value.given_as
    elif isinstance(value, str | os.PathLike):
        path, text = os.fsdecode(value), value if isinstance(value, str) else None
    else:
        return None
    return None if text is not None and _is_data(text, data_strings) else path


def with_own_paths(
    output: Batch, inputs: Iterable[Batch], store: MediaStore, values: Mapping[str, list[Any]] | None = None
) -> Batch:
    """Return the output of the user's code, trusting the paths that it made and those that its inputs trusted.

    Args:
        output: The rows that the code returned. They still have the sets of the batch that they were derived from.
        inputs: The results of `with_data_strings` that the code may have taken values from as well.
        store: Says which other columns will become media.
        values: The columns as the code returned them, if that was not as Arrow.
    """
    batches, returned = [output, *inputs], _frozen(output)
    data_strings = _joined(batch.data_strings for batch in batches)

    def find() -> Iterator[str]:
        schemas: tuple[Columns, ...] = (returned.features, *store.later_types)
        media_fields = {field for columns in schemas for field, kind in types.leaves(columns) if isinstance(kind, File)}
        for name, feature in returned.features.items():
            if any(f"{field}.".startswith(f"{name}.") for field in media_fields):
                column = decoder(feature, UNDECODED)(returned.columns[name]) if values is None else values.get(name)
                for value in _media_values(column, name, media_fields):
                    if path := _own_path(value, data_strings):
                        yield from (_without_segment(path), _without_segment(urls.absolute(path)), path)

    inherited = _joined(batch.trusted_paths for batch in batches)
    return replace(output, trusted_paths=(*inherited, LazySet(find)), data_strings=data_strings)
