"""Prints the results of commands. Text from the data is escaped, so it cannot act as markup or control the terminal."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from typing import TYPE_CHECKING, Any

from dsio.sizes import counted, format_bytes, printable

if TYPE_CHECKING:
    from dsio.ops.verify import VerifyReport
    from dsio.runtime.report import Report
    from dsio.table.maintenance.gc import GcReport
    from dsio.table.maintenance.history import VersionInfo
    from dsio.table.records import Duplicate, Rejection

_CELL_CHARACTERS = 120
_EXAMPLES = 3
_MAX_ELEMENTS = 48  # enough for the joints of a humanoid robot


def to_stdout(*lines: str) -> None:
    print("\n".join(printable(line) for line in lines))


def to_stderr(message: str) -> None:
    print(printable(message, keep="\n"), file=sys.stderr)


def stdout_to_stderr(enabled: bool) -> AbstractContextManager[Any]:
    """Redirect stdout if `enabled`, to keep it clean for JSON. A map may print, and so does Ray when a node is lost."""
    return redirect_stdout(sys.stderr) if enabled else nullcontext()


def as_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=lambda report: report.to_dict()))


def table(names: Iterable[str], rows: list[dict[str, str]]) -> None:
    """Print rows as a table. Long cells are shortened, and lines wrap only on a terminal."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    def cell(text: str) -> Text:
        shown = text[:_CELL_CHARACTERS] + "…" if len(text) > _CELL_CHARACTERS else text
        return Text(printable(shown), overflow="fold")

    names = list(names)
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in names:
        grid.add_column(cell(name), overflow="fold")
    for row in rows:
        grid.add_row(*(cell(row.get(name, "null")) for name in names))
    Console(width=None if sys.stdout.isatty() else (3 + _CELL_CHARACTERS) * max(1, len(names))).print(grid)


def _aligned(pairs: dict[str, str]) -> list[str]:
    width = max(map(len, pairs), default=0)
    return [f"  {name:<{width}}  {text}" for name, text in pairs.items()]


def _split_summary(split: dict[str, int]) -> str:
    return f"{counted(split['rows'], 'row')}, {counted(split['shards'], 'shard')}, {format_bytes(split['bytes'])}"


def _splits(splits: dict[str, dict[str, int]]) -> list[str]:
    return _aligned({name: _split_summary(split) for name, split in splits.items()})


def _features(described: dict[str, Any]) -> list[str]:
    from dsio.schema import schema, types

    features = schema.Features(described)
    return ["Features:", *_aligned({name: types.describe(feature) for name, feature in features.items()})]


def _samples(counts: dict[str, int]) -> str:
    duplicates = f" ({counted(counts['duplicates'], 'duplicate')})" if counts["duplicates"] else ""
    added = f", {counts['added']:,} added" if counts["added"] else ""
    read, written, filtered, rejected = (f"{counts[name]:,}" for name in ("read", "written", "filtered", "rejected"))
    return f"Samples: {read} read, {written} written, {filtered} filtered{duplicates}, {rejected} rejected{added}"


def conversion(report: Report, is_unchanged: bool) -> None:
    """Print the report of a conversion, or the plan of a dry run."""
    if plan := report.plan:
        to_stdout(
            f"Would write about {format_bytes(plan['expected_bytes'])} of {report.format} to {report.output}, "
            f"on the {report.engine} engine",
            *report.notes,
            *_aligned({split: counted(units, "unit") for split, units in plan["units"].items()}),
            *_features(plan["features"]),
            "First rows:",
        )
        table(plan["features"], plan["rows"])
        return
    units = report.units
    if is_unchanged:
        headline, samples = f"Nothing changed: {report.output} is up to date", []
    else:
        headline = f"Wrote {report.output}" if units["converted"] else f"Nothing to convert for {report.output}"
        ignored = f"; {counted(report.ignored, 'file')} ignored" if report.ignored else ""
        samples = [_samples(report.samples) + ignored]
    where = f", on Ray with {counted(report.nodes, 'node')}" if report.engine == "ray" and report.nodes else ""
    lines = [
        f"{headline} ({report.format}, {report.seconds:.1f} s)",
        *_splits(report.splits),
        *samples,
        f"Units: {units['converted']:,} converted, {units['reused']:,} reused{where}",
    ]
    if report.samples["rejected"]:
        lines.append("dsio info lists the rejected samples.")
    if report.samples["duplicates"]:
        lines.append("dsio info --duplicates lists each duplicate, with the sample that stayed.")
    to_stdout(*lines, *report.notes, f"Load it with: dsio.load_from_disk({report.output!r})")


def _edit_summary(edit: dict[str, Any], is_dry: bool) -> list[str]:
    rows, fragments = counted(edit["rows"], "row"), counted(edit["fragments"], "shard")
    verbs = {"update": "Updated", "delete": "Deleted", "compact": "Compacted"}
    verb = f"Would {edit['operation']}" if is_dry else verbs[edit["operation"]]
    columns = f" ({', '.join(edit['columns'])})" if edit["operation"] == "update" and edit["columns"] else ""
    rewriting = f"{'and rewrite' if is_dry else 'which rewrote'} {fragments}"
    lines = [f"{verb} {rows}{columns}, {rewriting if edit['fragments'] else 'without rewriting a shard'}"]
    if "keys" in edit:
        lines.append(f"Keys: {edit['matched']:,} of {edit['keys']:,} matched")
    return lines


def _push_summary(report: Report, push: dict[str, Any], is_dry: bool) -> list[str]:
    uploaded, deleted = push["uploaded"], push["deleted"]
    target = f"{report.output} ({'private' if push['private'] else 'public'}, config {push['config']})"
    counts = f"{counted(len(uploaded), 'file')} ({'about ' * is_dry}{format_bytes(sum(uploaded.values()))})"
    kept = f"{report.units['reused']:,}"
    if is_dry:
        return [
            f"Would push to {target}",
            *_splits(report.splits),
            f"It would upload {counts}, keep {kept} and delete {len(deleted):,}",
            *(f"  upload {name} (about {format_bytes(size)})" for name, size in uploaded.items()),
            *(f"  delete {name}" for name in deleted),
        ]
    if not push["commits"]:
        return [f"Nothing changed: {target} is up to date", *_splits(report.splits)]
    summary = f"Uploaded {counts}, kept {kept} and deleted {len(deleted):,}, in {counted(push['commits'], 'commit')}"
    return [f"Pushed to {target} in {report.seconds:.1f} s", *_splits(report.splits), summary]


def edit(report: Report, is_dry: bool) -> None:
    """Print the report of an update, a delete, a compaction, an export or a push."""
    if report.push:
        to_stdout(*_push_summary(report, report.push, is_dry), *report.notes)
    elif report.edit is None:
        exported = f"Exported to {report.output} ({report.seconds:.1f} s)"
        to_stdout("Would export to about this:" if is_dry else exported, *_splits(report.splits), *report.notes)
    elif is_dry:
        to_stdout(*_edit_summary(report.edit, is_dry))
    else:
        version = f"{report.output} is at version {report.edit['version']} ({report.seconds:.1f} s)"
        to_stdout(*_edit_summary(report.edit, is_dry), version, *_splits(report.splits), *report.notes)


def _duration(hours: float) -> str:
    return f"{hours:,.1f} hours" if hours >= 1 else f"{60 * hours:.1f} minutes"


def _stats_row(name: str, summary: dict[str, Any]) -> dict[str, str]:
    spread, prefix = summary.get("size") or summary.get("length") or summary, "length " * ("length" in summary)

    def shown(value: Any) -> str:
        if "size" in summary:
            return format_bytes(int(value))
        return f"{value:.6g}" if isinstance(value, float) else str(value)

    more = [f"{value!s:.30} ({count:,})" for value, count in summary.get("common", ())[:_EXAMPLES] if count > 1]
    if isinstance(summary.get("mean"), list):  # `stats` prints the elements in a table of their own.
        spread = summary.get("length", {})
    if "files" in summary:
        more = [f"{counted(summary['files'], 'file')}, {format_bytes(summary['bytes'])}"]
        more += [_duration(summary["hours"])] if "hours" in summary else []
        more += [f"{summary['unreadable']:,} missing or unreadable"] if summary["unreadable"] else []
    return {
        "column": name,
        "type": summary["type"].partition("(")[0],
        "nulls": f"{summary['nulls']:,}",
        "range": f"{prefix}{shown(spread['min'])} to {shown(spread['max'])}" if "min" in spread else "",
        "quartiles": ", ".join(
            shown(spread["quantiles"][level]) for level in ("0.25", "0.5", "0.75") if "quantiles" in spread
        ),
        "common values, totals": ", ".join(more),
    }


def _element_rows(name: str, summary: dict[str, Any]) -> list[dict[str, str]]:
    """Return a row for each of a vector's first elements. Only the JSON has those of an array with more dimensions."""
    means, keys = summary.get("mean"), ("mean", "std", "min", "max")
    if not isinstance(means, list) or isinstance(means[0], list):
        return []
    rows = [
        {"element": f"{name}[{index}]"}
        | {key: "" if summary[key][index] is None else f"{summary[key][index]:.6g}" for key in keys}
        for index in range(min(len(means), _MAX_ELEMENTS))
    ]
    rest = {"element": f"… --json has all {len(means):,}"} | dict.fromkeys(keys, "")
    return [*rows, rest] if len(means) > _MAX_ELEMENTS else rows


def stats(statistics: dict[str, Any]) -> None:
    for split, summary in statistics["splits"].items():
        to_stdout(f"{split}: {counted(summary['rows'], 'row')}")
        rows = [_stats_row(name, column) for name, column in summary["columns"].items()]
        table(rows[0] if rows else (), rows)
        if rows := [row for name, column in summary["columns"].items() for row in _element_rows(name, column)]:
            to_stdout("")
            table(rows[0], rows)


def info(about: dict[str, Any]) -> None:
    from dsio.table.provenance.recipes import as_flags
    from dsio.table.records import Rejection

    lines = [about["path"], *_splits(about["splits"]), *_features(about["features"])]
    lines += [f"{name.capitalize()}: {text:.200}" for name, text in about["info"].items() if isinstance(text, str)]
    if "format" not in about:
        to_stdout(*lines, "Format: opened by Hugging Face's files; it has no dsio commit")
        return
    tagged = f", tagged {', '.join(about['tags'])}" if about["tags"] else ""
    lines += [
        f"Format: {about['format']}, format version {about['format_version']}",
        f"Version: {about['commit']} ({about['operation']}), "
        f"by dsio {about['dsio_version']} at {about['created']}{tagged}",
        f"Sources: {', '.join(about['sources'][:5])}{', …' if len(about['sources']) > 5 else ''}",
        f"Recipe: {as_flags(about['recipe']) or 'no options'}",
        _samples(about["samples"]),
    ]
    rates = dict.fromkeys(f"{entry['fps']}".removesuffix(".0") for entry in about["source_metadata"] if "fps" in entry)
    lines += [f"Frames per second in the source: {', '.join(rates)}"] if rates else []
    lines += [f"Duration of {name}: {_duration(hours)}" for name, hours in about["hours"].items()]
    for cause, samples in about["rejected"].items():
        lines.append(f"Rejected, {cause}: {len(samples):,}")
        for sample in samples[:_EXAMPLES]:
            last_line = sample["reason"].strip().rpartition("\n")[2]
            lines.append(f"  {Rejection(**sample | {'reason': last_line})}")
        if len(samples) > _EXAMPLES:
            lines.append("  … --rejected lists them all")
    to_stdout(*lines, *about["notes"])


def rejections(records: Iterable[Rejection], as_json_lines: bool) -> None:
    """Print a line for each rejected sample. As text, a traceback is shortened to its last line."""
    import msgspec

    for record in records:
        if as_json_lines:
            print(json.dumps(msgspec.to_builtins(record)))
        else:
            to_stdout(str(msgspec.structs.replace(record, reason=record.reason.strip().rpartition("\n")[2])))


def duplicates(records: Iterable[Duplicate], as_json_lines: bool) -> None:
    for record in records:
        if as_json_lines:
            print(json.dumps({"sample": record.sample, "kept": record.kept}))
        else:
            to_stdout(f"{record.sample}: the same as {record.kept}")


def versions(history: list[VersionInfo]) -> None:
    rows = [
        {
            "number": str(version.number),
            "created": version.created,
            "operation": version.operation,
            "rows": f"{version.rows:,}",
            "tags": ", ".join(version.tags),
            "available": "yes" if version.available else "no",
        }
        for version in history
    ]
    table(rows[0], rows)


def tag(kept: VersionInfo | None, name: str) -> None:
    """Print what a tag keeps, or that it was deleted if `kept` is None."""
    if kept:
        to_stdout(f"The tag {name} keeps version {kept.number} ({counted(kept.rows, 'row')})")
    else:
        to_stdout(f"Deleted the tag {name}")


def restoration(newest: VersionInfo, version: int | str) -> None:
    to_stdout(f"The newest version is {newest.number}, with the {counted(newest.rows, 'row')} of {version}")


def verification(report: VerifyReport) -> None:
    checked = f"{counted(report.files, 'file')} ({format_bytes(report.bytes)})"
    if report.referenced:
        checked += f" and {counted(report.referenced, 'referenced file')}"
    if report.ok:
        to_stdout(f"OK: {checked}")
        return
    to_stdout(*map(str, report.problems), f"{counted(len(report.problems), 'problem')} in {checked}")
    first = "delete the damaged files, and " if any(problem.is_damage for problem in report.problems) else ""
    to_stderr(f"Where no way out is named: {first}run the command that made the dataset again.")


def garbage_collection(report: GcReport) -> None:
    summary = f"{'Would remove' if report.dry_run else 'Removed'} {counted(len(report.removed), 'file')}"
    summary += f" ({format_bytes(report.bytes)})"
    if report.aborted_uploads:
        summary += f" and {counted(len(report.aborted_uploads), 'abandoned upload')}"
    to_stdout(*report.removed, *report.aborted_uploads, summary)
    if expired := report.expired_tags:
        verb = "Would delete" if report.dry_run else "Deleted"
        to_stdout(f"{verb} {counted(len(expired), 'expired tag')}: {', '.join(expired)}")
    for warning in report.warnings:
        to_stderr(f"warning: {warning}")
    if report.too_recent:
        to_stdout(
            f"Left {counted(report.too_recent, 'recent file')} that a running job or reader may need; see --older-than"
        )
