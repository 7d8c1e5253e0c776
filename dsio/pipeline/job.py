"""A job: what all its units share, and what makes two runs the same job."""

from dataclasses import dataclass, field, replace
from typing import Any

from dsio.features import schema
from dsio.features.types import Columns
from dsio.filters import RowFilter
from dsio.options import Options, did_you_mean
from dsio.sources.context import Context
from dsio.sources.files import SourceFiles
from dsio.sources.functions import load_function, value_identity
from dsio.sources.ledger import Ledger
from dsio.sources.plan import Plan, Source
from dsio.storage import Folder
from dsio.store.records import digest

_RENAMED = "; a filter sees the source's own column names, before any is renamed or becomes media"
_SHAPING = (
    "media", "shard_size", "columns", "rename", "kind", "drop_labels", "split", "key_at", "file_column", "encoding",
    "keep_together", "check_media",
)  # fmt: skip


@dataclass(frozen=True)
class Job:
    options: Options
    filter: RowFilter | None
    output: Folder | None  # a stream has none
    from_python: bool = False
    id: str = ""
    format: str = "arrow"
    is_dict: bool = True
    marker: bytes = b""
    # From the plan:
    source_features: Columns = field(default_factory=dict)
    copied: frozenset[str] = frozenset()
    shared: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def new(cls, options: Options, output: Folder | None) -> "Job":
        has_filter = options.filters is not None and not (
            isinstance(options.filters, list | tuple) and not options.filters
        )
        options = replace(options, map=load_function(options.map)) if options.map is not None else options
        return cls(options, RowFilter(options.filters) if has_filter else None, output)

    def identified(self, source: Source, format: str) -> "Job":
        """A job is its sources and the options that change its output: not the engine, the budget or the mode."""
        options = self.options
        shaping = {name: getattr(options, name) for name in _SHAPING}
        code = [self.filter and self.filter.identity, options.map and value_identity(options.map)]
        return replace(
            self, format=format, id=digest([source.identity, format, shaping, schema.dumps(options.features), code])
        )

    def with_plan(self, plan: Plan) -> "Job":
        copied = frozenset(self.options.rename.get(name, name) for name in plan.copied)
        return replace(self, source_features=plan.features, copied=copied, shared=plan.shared)

    def context(self, ledger: Ledger, output: Columns | None = None, careful: bool = False) -> Context:
        return Context(
            self.options,
            SourceFiles(self.options.source_options),
            ledger,
            self.filter,
            features=dict(self.source_features),
            output=dict(output or {}),
            shared=self.shared,
            streaming=self.output is None,
            careful=careful,
        )

    def unseen_columns(self, context: Context) -> dict[str, str]:
        """Those that the options name, each with what may have been meant."""
        filtered = self.filter.names if self.filter else frozenset()
        named = {*(self.options.columns or ()), *self.options.rename, *self.options.features}
        hints = {
            name: did_you_mean(name, context.seen - {name})
            for name in named - context.seen | filtered - context.filtered_on
        }
        return {name: _RENAMED if name in context.seen else hints[name] for name in sorted(hints)}
