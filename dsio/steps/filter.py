"""The first step: numbering groups and choosing rows, both by the source's own columns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from dsio.filters import RowFilter
from dsio.sources.batch import Batch
from dsio.sources.groups import GroupNumbers, group_column
from dsio.steps.interface import Scope, Step


@dataclass
class Filter(Step):
    """Then it has the source finish the rows that stay."""

    filter: RowFilter | None
    keep_together: str | None

    def fingerprint(self) -> Any:
        return {"filter": self.filter.identity if self.filter else None, "keep_together": self.keep_together}

    def run(self, batches: Iterator[Batch], scope: Scope) -> Iterator[Batch]:
        groups = GroupNumbers()
        for batch in batches:
            scope.seen.update(batch.columns)
            if self.keep_together and len(batch):
                batch = replace(batch, groups=groups.number(group_column(batch.columns, self.keep_together)))
            if self.filter:
                batch = batch.filter(self.filter.mask(batch.columns, batch.features, len(batch), scope.filtered_on))
            if batch.resolve:
                batch = batch.resolve(replace(batch, resolve=None))
                scope.seen.update(batch.columns)
            yield batch
