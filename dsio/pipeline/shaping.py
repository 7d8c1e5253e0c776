"""Choosing and renaming columns, and bringing each batch to the output's schema."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio.features import types
from dsio.features.columnar import to_mask
from dsio.features.conform import conform, conform_leniently
from dsio.features.merge import check_column_count, merge
from dsio.features.types import NULL, Columns
from dsio.sources.batch import Batch, Fault, Faults
from dsio.sources.context import Context, note_misfits


def select_and_rename(batch: Batch, context: Context) -> Batch:
    chosen, rename = context.options.columns, context.options.rename
    if chosen is None and not rename:
        return batch
    names = [name for name in batch.columns if context.is_selected(name)]
    if chosen:
        names.sort(key=lambda name: chosen.index(name if name in chosen else rename[name]))
    columns: dict[str, pa.Array] = {}
    features: Columns = {}
    faults: Faults = {}
    for name in names:
        new, column, feature = rename.get(name, name), batch.columns[name], batch.features[name]
        if new in columns:
            for row in np.flatnonzero(to_mask(pc.and_(columns[new].is_valid(), column.is_valid()))).tolist():
                faults[row] = Fault(
                    "renamed columns collide", f"--rename makes {name!r} into {new!r}, which this sample has already"
                )
            merged = merge(features[new], feature, new)
            both = pa.concat_arrays([conform(columns[new], features[new], merged), conform(column, feature, merged)])
            column, feature = both.take(np.arange(len(batch)) + len(batch) * to_mask(column.is_valid())), merged
        columns[new], features[new] = column, feature
    context.seen.update(columns)
    return context.reject(replace(batch, columns=columns, features=features), faults)


def to_output(batch: Batch, context: Context) -> Batch:
    """Widen the output's schema to hold this batch, and give the batch all of that schema."""
    declared, output = context.options.features, context.output
    for name, feature in batch.features.items():
        output[name] = declared.get(name) or merge(output.get(name, NULL), feature, name)
    output |= declared
    if not output and (chosen := context.options.columns):  # Arrow cannot count rows without a column
        output[context.options.rename.get(chosen[0], chosen[0])] = NULL
    check_column_count(len(output))
    columns: dict[str, pa.Array] = {}
    faults: Faults = {} if output else dict.fromkeys(range(len(batch)), Fault("empty row", "it has no columns"))
    for name, feature in output.items():
        if name in batch.columns:
            columns[name], failures = conform_leniently(batch.columns[name], batch.features[name], feature)
            note_misfits(faults, failures, name)
        else:
            columns[name] = pa.nulls(len(batch), types.arrow_type(feature))
    return context.reject(replace(batch, columns=columns, features=dict(output)), faults)
