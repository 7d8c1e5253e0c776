"""Tells the media paths that the user's code made from those that it only passed on from its input.

dsio opens the first kind wherever they lead. The second kind are data, so the source's rules still apply to them.
"""

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from dsio.batch import Batch
from dsio.media import segments
from dsio.media.encoded import StoredMedia
from dsio.schema import columnar, json_text, types
from dsio.schema.types import Columns, File, Json
from dsio.steps.media import MediaStore
from dsio.storage import urls
from dsio.values.decode import UNDECODED, decoder
from dsio.values.lazy_set import LazySet


def _strings_in_json(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings_in_json(item)


def _strings_in(batch: Batch) -> Iterator[str]:
    """Yield a batch's text at any depth, including the paths of its media and the strings inside its JSON."""
    for name, feature in batch.features.items():
        for leaf, kind, _ in columnar.leaves(batch.columns[name], feature):
            values = columnar.fields_of(leaf)["path"] if isinstance(kind, File) else leaf
            if columnar.is_text(values.type):
                strings = values.drop_null().unique().to_pylist()
                yield from _strings_in_json(list(map(json_text.load, strings))) if isinstance(kind, Json) else strings


class CodeInput:
    """Describes a batch that the user's code receives."""

    def __init__(self, batch: Batch) -> None:
        self.trusted_paths, self.strings = batch.trusted_paths, LazySet(partial(_strings_in, batch))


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


def _own_path(value: Any, inputs: Collection[CodeInput]) -> str | None:
    """Return the path of a media value, or None if it has bytes, or if the code gave it as a string of its input."""
    if isinstance(value, Mapping):
        value = value.get("path") if value.get("bytes") is None else None
    if isinstance(value, StoredMedia):
        path, text = value.path if value.data is None else None, value.given_as
    elif isinstance(value, str | os.PathLike):
        path, text = os.fsdecode(value), value if isinstance(value, str) else None
    else:
        return None
    return None if text is not None and any(text in given.strings for given in inputs) else path


def with_own_paths(
    output: Batch, inputs: Collection[CodeInput], store: MediaStore, values: Mapping[str, list[Any]] | None = None
) -> Batch:
    """Return the output of the user's code, trusting the paths that it made and those that its inputs trusted.

    Args:
        output: The rows that the code returned.
        inputs: The batches that these rows may have come from.
        store: Says which other columns will become media.
        values: The columns as the code returned them, if that was not as Arrow.
    """

    def find() -> Iterator[str]:
        schemas: tuple[Columns, ...] = (output.features, *store.later_types)
        media_fields = {field for columns in schemas for field, kind in types.leaves(columns) if isinstance(kind, File)}
        for name, feature in output.features.items():
            if any(f"{field}.".startswith(f"{name}.") for field in media_fields):
                column = decoder(feature, UNDECODED)(output.columns[name]) if values is None else values.get(name)
                for value in _media_values(column, name, media_fields):
                    if path := _own_path(value, inputs):
                        yield from (segments.split(path)[0], segments.split(urls.absolute(path))[0], path)

    inherited = dict.fromkeys(paths for given in inputs for paths in given.trusted_paths)
    return replace(output, trusted_paths=(*inherited, LazySet(find)))


class _Carried:
    """Carries a step's input to the batches that the step derives from it. It is an empty set of trusted paths."""

    def __init__(self, given: CodeInput) -> None:
        self.given = given

    def __contains__(self, path: object) -> bool:
        return False


class StepPaths:
    """Finds the paths that a custom step made. The step may hold a batch back while it takes later ones."""

    def __init__(self, store: MediaStore) -> None:
        self._store, self._latest = store, list[CodeInput]()

    def before(self, batch: Batch) -> Batch:
        """Return the batch to give to the step."""
        self._latest = [given := CodeInput(batch)]
        return replace(batch, trusted_paths=(*batch.trusted_paths, _Carried(given)))

    def after(self, batch: Batch) -> Batch:
        """Return a batch that the step has yielded, trusting the paths that it made."""
        carried = [paths.given for paths in batch.trusted_paths if isinstance(paths, _Carried)]
        return with_own_paths(batch, {*carried, *self._latest}, self._store)
