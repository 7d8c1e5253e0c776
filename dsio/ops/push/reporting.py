"""Builds the report of a push."""

from typing import Any

from dsio.ops.export.exporter import ExportWork
from dsio.ops.push.repository import Repository
from dsio.runtime.report import Report
from dsio.runtime.runner import Runner
from dsio.table.records import Counts


def push_report(
    runner: Runner,
    repository: Repository,
    splits: dict[str, list[str]],
    uploads: list[ExportWork],
    details: dict[str, Any],
    notes: list[str],
) -> Report:
    """Report on the config that `details` names. In a dry run, the sizes of the `uploads` are estimates."""
    files = {work.name: (work.stop - work.start, work.size) for work in uploads}
    files |= {name: (file.rows, file.size) for name, file in repository.own_files(details["config"]).items()}
    rows, sizes = ({name: pair[index] for name, pair in files.items()} for index in (0, 1))
    by_split = {
        split: {
            "rows": sum(rows[name] for name in names),
            "shards": len(names),
            "bytes": sum(sizes[name] for name in names),
        }
        for split, names in splits.items()
    }
    uploaded, total = {work.name: sizes[work.name] for work in uploads}, sum(own["rows"] for own in by_split.values())
    return runner.report(
        Counts(read=total, written=total),
        sum(map(len, splits.values())),
        len(uploads),
        output=repository.url,
        format="hub",
        splits=by_split,
        notes=notes,
        push=details | {"uploaded": uploaded, "private": repository.is_private, "commit": repository.head},
    )
