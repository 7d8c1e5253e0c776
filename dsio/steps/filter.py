"""The first step: numbering groups and choosing rows, both by the source's own columns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from dsio.errors import OptionError
from dsio.features import columnar
from dsio.features.types import File
from dsio.filters import RowFilter
from dsio.sources.batch import Batch
from dsio.sources.groups import GroupNumbers, group_column
from dsio.steps.fetch import Fetch
from dsio.steps.interface import Step, StepContext
from dsio.steps.probe import SUFFIX, probed
from dsio.steps.segment import MakeSegments


@dataclass
class Filter(Step):
    """Drop the rows that fail the filter, before any media is read.

    The source then finds the media of the rows that stay. With `probes` it does so first, since the filter reads
    descriptions of the media.
    """

    filter: RowFilter | None
    keep_together: str | None
    segment: MakeSegments | None = None
    probes: bool = False

    def fingerprint(self) -> Any:
        own = {"filter": self.filter.identity if self.filter else None, "keep_together": self.keep_together}
        return own | {"segment": self.segment and [self.segment.start, self.segment.duration]}

    def _finished(self, batch: Batch, context: StepContext) -> Batch:
        if batch.resolve:
            batch = batch.resolve(replace(batch, resolve=None))
            context.seen.update(batch.columns)
        return self.segment.apply(batch, context) if self.segment else batch

    def _mask(self, batch: Batch, context: StepContext) -> Any:
        assert self.filter
        used = self.filter.for_columns({name: column.type for name, column in batch.columns.items()}).names
        _check_media_fields(used, batch)
        names = used - self.filter.names
        if late := context.compared is not None and len(batch) and sorted(names - context.compared):
            raise OptionError(about_late_column(late[0]))
        context.compared = names if len(batch) else context.compared
        return self.filter.mask(batch.columns, batch.features, len(batch), context.filtered_on)

    def run(self, batches: Iterator[Batch], context: StepContext) -> Iterator[Batch]:
        groups, checked = GroupNumbers(), None
        for batch in batches:
            context.seen.update(batch.columns)
            if self.filter and checked != batch.features:
                # At first `seen` has only the source's columns, also those not read. Later steps add their own.
                self.filter.check_words(batch.features, context.seen if checked is None else ())
                checked = batch.features
            if self.keep_together and len(batch):
                batch = replace(batch, groups=groups.number(group_column(batch.columns, self.keep_together)))
            if not self.probes:
                yield self._finished(batch.filter(self._mask(batch, context)) if self.filter else batch, context)
                continue
            start = 0
            for piece in Fetch().run(iter([self._finished(batch, context)]), context):
                yield self._probed(batch.slice(start, start + len(piece)), piece, context)
                start += len(piece)

    def _probed(self, as_read: Batch, finished: Batch, context: StepContext) -> Batch:
        """The filter sees the rows as they were read, with the descriptions of their media."""
        finished = probed(finished, context)
        if not self.filter:
            return finished
        added = {name: it for name, it in finished.features.items() if name.endswith(SUFFIX)}
        columns = as_read.columns | {name: finished.columns[name] for name in added}
        keep = self._mask(replace(as_read, columns=columns, features=as_read.features | added), context)
        keep[list(finished.faults)] = True  # a file that cannot be probed is a bad sample, and not a mismatch
        return finished.filter(keep)


def _check_media_fields(used: frozenset[str], batch: Batch) -> None:
    """Raise if the filter reads a field of media that is still only a path, and so not what will be stored."""
    for name in sorted(used):
        outer = name.rpartition(".")[0]
        found = None if name in batch.columns else columnar.find_field(batch.columns, batch.features, outer)
        if found and isinstance(found[1], File) and name.endswith((".bytes", ".path")):
            media = found[0]
            if columnar.fields_of(media)["bytes"].null_count > media.null_count:
                raise OptionError(
                    f"the filter names {name!r}, but it runs before these files are read. For their size, give --probe "
                    f"and filter on {outer}{SUFFIX}.bytes. Otherwise convert first, and then filter the dataset"
                )


def about_late_column(name: str) -> str:
    """For a word of the filter that is a column of only some samples."""
    return (
        f"the filter has the word {name}, which is a column of only some samples. "
        f"Write ({name}) for the column, or put quotes around it for the text"
    )
