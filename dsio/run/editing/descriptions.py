"""Keeping the `COLUMN_info` that `--probe` added true when an update replaces the media that it describes."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from dsio.features import types
from dsio.features.conform import conform
from dsio.features.media.info import info_fields
from dsio.features.merge import merge_columns
from dsio.features.types import NULL, Columns, File, List
from dsio.sources.batch import Batch
from dsio.steps.probe import SUFFIX


def is_description(name: str, stored: Columns) -> bool:
    """Tell whether the dataset has a column of this name that `--probe` made for a column of media."""
    media = stored.get(name.removesuffix(SUFFIX)) if name.endswith(SUFFIX) and name in stored else None
    while isinstance(media, List):
        media = media.feature
    if not isinstance(media, File):
        return False
    paths = dict(types.leaves(stored[name])).keys()
    return "bytes" in paths and paths <= info_fields(media).keys()


def description_in(piece: Batch, name: str) -> Batch:
    """Return only the column `name` of rows that were probed. It is null where the new values are no media."""
    column = piece.columns.get(name, pa.nulls(len(piece)))
    return replace(piece, columns={name: column}, features={name: piece.features.get(name, NULL)})


def with_descriptions(given: Batch | None, probed: list[Batch], name: str) -> Batch:
    """Return the probed descriptions as one batch, together with those that the update gave for other rows."""
    pieces = list(probed)
    if given is not None:
        pieces.append(given.filter(~np.isin(given.ids, np.concatenate([piece.ids for piece in probed]))))
    features = merge_columns(piece.features for piece in pieces)
    values = pa.concat_arrays([conform(piece.columns[name], piece.features[name], features[name]) for piece in pieces])
    ids = np.concatenate([piece.ids for piece in pieces])
    order = np.argsort(ids)
    return Batch({name: values.take(order)}, features, ids[order], probed[0].origin)
