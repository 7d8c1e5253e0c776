"""Keeps a row's annotations on its picture when an update replaces that picture."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from dsio.batch import Batch, Faults
from dsio.ops.edit.new_values import NewValues, StoredValues
from dsio.ops.edit.patch import differing
from dsio.ops.edit.typing_rules import fitted
from dsio.schema import annotations, types
from dsio.schema.columnar import Mask
from dsio.schema.types import NULL, Columns, Feature, Image
from dsio.shapes import moving
from dsio.shapes.fields import Table
from dsio.shapes.replaced import with_annotations_checked
from dsio.shapes.untyped import untyped_coordinates
from dsio.sources.columns import note_mismatches
from dsio.steps.annotations.annotate import pictures_of, table_of
from dsio.steps.annotations.resize import ResizeAnnotations
from dsio.steps.interface import Step, StepContext
from dsio.steps.transcode import Transcode
from dsio.table.media import linked_paths
from dsio.values.conform import concatenate, conform_leniently

_Typed = tuple[pa.Array, Feature]


def _with_rows_replaced(whole: _Typed, rows: Mask, parts: list[_Typed], name: str) -> _Typed:
    """Return the column `whole` with the marked rows replaced by the values of `parts`, in order."""
    values, feature = concatenate([*parts, whole], name)
    return values.take(np.where(rows, np.cumsum(rows) - 1, np.arange(len(rows)) + rows.sum())), feature


@dataclass
class AnnotationKeeper:
    """Adds to an update's new values the annotations that must change with them."""

    stored: Columns
    declared: Columns
    steps: list[Step]  # the update's steps for media
    read_old: StoredValues
    context: StepContext

    def _related(self, features: Columns) -> list[str]:
        """Return the columns that contain pictures, or anything that may describe one."""
        paths = [*annotations.shapes_in(features), *untyped_coordinates(features), "area", "segmentation"]
        paths += moving.STATED_SIZE_COLUMNS
        return [
            name
            for name, feature in features.items()
            if types.contains(feature, Image) or any(f"{path}.".startswith(f"{name}.") for path in paths)
        ]

    def _updated(self, new: NewValues, names: list[str], old: Table) -> Batch:
        """Return these columns as the update would leave them, before any transcoding."""
        columns, features, faults = dict(old.columns), dict(old.features), Faults()
        for name in (name for name in names if name in new.given and name in new.batch.columns):
            values, found, is_given = new.batch.columns[name], new.batch.features[name], new.given[name]
            if wanted := self.declared.get(name):
                values, failures = conform_leniently(values, found, wanted)
                note_mismatches(faults, failures, name)
            else:
                values, wanted = fitted(values, found, self.stored.get(name, NULL))
            if name in columns and not is_given.all():
                given = [(values.filter(is_given), wanted)]
                values, wanted = _with_rows_replaced((columns[name], features[name]), is_given, given, name)
            columns[name], features[name] = values, wanted
        return replace(new.batch, columns=columns, features=features).with_faults(faults)

    def _with_masks_resized(self, batch: Batch, is_new: dict[str, Mask], transcode: Transcode) -> Batch:
        """Resize the stored masks of new pictures, which the update would otherwise leave alone."""
        rows = is_new.get(moving.main_picture(batch.features) or "")
        if rows is None or not rows.any():
            return batch
        for name in (name for name, feature in batch.features.items() if types.contains(feature, types.Mask)):
            whole = batch.columns[name], batch.features[name]
            masks = replace(batch, columns={name: whole[0]}, features={name: whole[1]}).filter(rows)
            parts = list(transcode.run(iter([masks]), self.context))
            faults = {
                int(batch.ids.searchsorted(part.ids[row])): why for part in parts for row, why in part.faults.items()
            }
            values, _ = _with_rows_replaced(whole, rows, [(part.columns[name], whole[1]) for part in parts], name)
            batch = replace(batch, columns=batch.columns | {name: values}).with_faults(faults)
        return batch

    def completed(self, new: NewValues) -> NewValues:
        """Return the new values with the annotations that change with them. Raise if others would not match."""
        features = self.stored | {name: found for name, found in new.batch.features.items() if name not in self.stored}
        features |= self.declared
        transcode = next((step for step in self.steps if isinstance(step, Transcode)), None)
        sets_media = any(types.contains(features.get(name, NULL), Image | types.Video) for name in new.given)
        if not (sets_media and (transcode or annotations.contains_annotations(self.stored))):
            return new
        names = self._related(features)
        names += [name for name in new.given if types.contains(features.get(name, NULL), types.Video)]
        old_columns = self.read_old(names, new.batch.ids)
        old = Table(old_columns, {name: self.stored[name] for name in old_columns})
        updated = self._updated(new, names, old)
        updated = replace(updated, trusted_paths=(*updated.trusted_paths, linked_paths(old.columns, old.features)))
        self.context.media.set_current_batch(updated)
        pictures = replace(pictures_of(self.context), may_be_missing=True)  # The update may replace lost files.
        confirmed = annotations.shapes_in(self.declared) | annotations.masks_in(self.declared)
        checked = with_annotations_checked(old, table_of(updated), pictures, confirmed)
        moved = replace(updated, columns=checked.columns)

        def differs(name: str) -> Mask:
            before = old.columns.get(name, pa.nulls(len(updated)))
            return differing(updated.columns[name], updated.features[name], before, old.features.get(name, NULL))

        if transcode:
            is_new = {name: differs(name) & new.given[name] for name in updated.columns if name in new.given}
            step = ResizeAnnotations(transcode.image, transcode.video, self.declared)
            moved = step.resized(moved, self.context, is_new)
            if transcode.image and transcode.image.max_side:
                moved = self._with_masks_resized(moved, is_new, transcode)
        changed = [name for name in moved.columns if not moved.columns[name].equals(updated.columns[name])]
        if not (transcode or changed):
            return new
        batch = replace(
            new.batch,
            columns=new.batch.columns | {name: moved.columns[name] for name in changed},
            features=new.batch.features | {name: moved.features[name] for name in changed},
            faults=moved.faults,
        )
        return NewValues(batch, new.given | dict.fromkeys(changed, np.ones(len(batch), bool)), new.old | old_columns)
