"""Keeps the `COLUMN_info` columns of `--probe` correct when an update replaces the media that they describe."""

import numpy as np
import pyarrow as pa

from dsio.batch import Batch
from dsio.media.info import info_fields
from dsio.schema import types
from dsio.schema.merge import merge_columns
from dsio.schema.types import Columns, File, List
from dsio.steps.probe import SUFFIX
from dsio.values.conform import conform


def is_probe_column(name: str, stored: Columns) -> bool:
    """Return whether the dataset has a column of this name that `--probe` made for a media column."""
    media = stored.get(name.removesuffix(SUFFIX)) if name.endswith(SUFFIX) and name in stored else None
    while isinstance(media, List):
        media = media.feature
    if not isinstance(media, File):
        return False
    paths = dict(types.leaves(stored[name])).keys()
    return "bytes" in paths and paths <= info_fields(media).keys()


def merge_probed(given: Batch | None, probed: list[Batch], name: str) -> Batch:
    """Return the probed values of a column as one batch, together with the values `given` for other rows."""
    batches = list(probed)
    if given is not None:
        batches.append(given.filter(~np.isin(given.ids, np.concatenate([batch.ids for batch in probed]))))
    features = merge_columns(batch.features for batch in batches)
    values = pa.concat_arrays([conform(batch.columns[name], batch.features[name], features[name]) for batch in batches])
    ids = np.concatenate([batch.ids for batch in batches])
    order = np.argsort(ids)
    return Batch({name: values.take(order)}, features, ids[order], probed[0].origin)
