"""Adding to each media column a struct that describes its files."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from dsio.errors import MediaError, MissingDecoderError, OptionError, TypeMismatch
from dsio.features import columnar, types
from dsio.features.media.encoded import StoredMedia
from dsio.features.media.info import info_fields, media_info
from dsio.features.types import Feature, File, List
from dsio.sources.batch import Batch, Fault, Faults
from dsio.steps.interface import Step, StepContext
from dsio.storage.parallel import in_threads

SUFFIX = "_info"
_MOST_KEPT = 10_000


def _described(feature: Feature) -> Feature | None:
    if isinstance(feature, List):
        inner = _described(feature.feature)
        return inner and List(inner)
    return info_fields(feature) if isinstance(feature, File) else None


def _about(value: StoredMedia) -> dict[str, Any] | Fault:
    try:
        return media_info(value)
    except MissingDecoderError:
        raise
    except (MediaError, TypeMismatch) as error:
        return Fault("cannot be decoded", str(error))


def probed(batch: Batch, context: StepContext, only_again: bool = False) -> Batch:
    """With a description of each column of media, or of lists of it. A file that many rows name is opened once."""
    faults: Faults = {}

    def describe(column: pa.Array, feature: Feature, rows: Any) -> pa.Array:
        if isinstance(feature, List):
            items = describe(column.flatten(), feature.feature, rows.repeat(columnar.list_lengths(column)))
            return columnar.make_lists(columnar.list_lengths(column), items, columnar.null_mask(column))
        assert isinstance(feature, File)
        values = [it and StoredMedia(feature, it["bytes"], it["path"], context.files) for it in column.to_pylist()]
        values = [it if it and (it.data is not None or context.may_open(it.whole().path)) else None for it in values]
        if len(context.described) > _MOST_KEPT:
            context.described.clear()
        kind = type(feature)  # one file may be the video of one column and the sound of another
        linked = {(kind, it.path): it for it in values if it and it.data is None}
        new = {key: it for key, it in linked.items() if key not in context.described}
        context.described.update(zip(new, in_threads(_about, new.values()), strict=True))
        found = [it and (context.described[kind, it.path] if it.data is None else _about(it)) for it in values]
        faults.update((int(row), it) for row, it in zip(rows, found, strict=True) if isinstance(it, Fault))
        return pa.array([None if isinstance(it, Fault) else it for it in found], types.arrow_type(info_fields(feature)))

    columns, features = dict(batch.columns), dict(batch.features)
    for name, feature in batch.features.items():
        if described := _described(feature):
            own = features.get(name + SUFFIX)
            paths = dict(types.leaves(own)).keys() if own else set[str]()
            is_probed = "bytes" in paths and paths <= dict(types.leaves(described)).keys()
            if only_again and not is_probed:
                continue
            if own is not None and not is_probed:
                raise OptionError(
                    f"--probe would replace the column {name + SUFFIX!r}; give that another name with --rename"
                )
            columns[name + SUFFIX] = describe(batch.columns[name], feature, np.arange(len(batch)))
            features[name + SUFFIX] = described
    return replace(batch, columns=columns, features=features).with_faults(faults)


@dataclass
class Probe(Step):
    """It describes the media as it is stored. The filter probes the source's files itself, where it must."""

    only_again: bool = False  # for transcoded media, whose old description would be wrong

    def fingerprint(self) -> Any:
        return {"probe": not self.only_again}

    def run(self, batches: Iterator[Batch], context: StepContext) -> Iterator[Batch]:
        for batch in batches:
            context.check_stop()
            yield probed(batch, context, self.only_again)
