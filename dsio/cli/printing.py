"""Results for people. Text from the data is never markup, and never steers the terminal."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from typing import TYPE_CHECKING, Any

from dsio.sizes import counted, format_bytes, printable

if TYPE_CHECKING:
    from dsio.run.report import Report
    from dsio.table.gc import GcReport
    from dsio.table.history import VersionInfo
    from dsio.table.records import Duplicate, Rejection
    from dsio.table.verify import VerifyReport

_CELL_CHARACTERS = 120
_EXAMPLES = 3


def say(*lines: str) -> None:
    print("\n".join(printable(line) for line in lines))


def complain(message: str) -> None:
    print(printable(message, keep="\n"), file=sys.stderr)


def stdout_kept_clear(is_wanted: bool) -> AbstractContextManager[Any]:
    """For JSON. A map may print, and so does Ray when a node is lost."""
    return redirect_stdout(sys.stderr) if is_wanted else nullcontext()


def as_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def table(names: Iterable[str], rows: list[dict[str, str]]) -> None:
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


def _splits(splits: dict[str, dict[str, int]]) -> list[str]:
    return _aligned(
        {
            name: f"{counted(it['rows'], 'row')}, {counted(it['shards'], 'shard')}, {format_bytes(it['bytes'])}"
            for name, it in splits.items()
        }
    )


def _features(described: dict[str, Any]) -> list[str]:
    from dsio.features import schema, types

    return [
        "Features:",
        *_aligned({name: types.describe(feature) for name, feature in schema.Features(described).items()}),
    ]


def _samples(counts: dict[str, int]) -> str:
    shown = {
        name: f"{count:,} {name}" for name, count in counts.items() if count or name not in ("added", "duplicates")
    }
    if "duplicates" in shown:
        shown["filtered"] += f" ({counted(counts['duplicates'], 'duplicate')})"
    return "Samples: " + ", ".join(text for name, text in shown.items() if name != "duplicates")


def report(done: Report, is_unchanged: bool) -> None:
    if plan := done.plan:
        say(
            f"Would write about {format_bytes(plan['expected_bytes'])} of {done.format} to {done.output}, "
            f"on the {done.engine} engine",
            *done.notes,
            *_aligned({split: counted(units, "unit") for split, units in plan["units"].items()}),
            *_features(plan["features"]),
            "First rows:",
        )
        table(plan["features"], plan["rows"])
        return
    units = done.units
    if is_unchanged:
        headline, samples = f"Nothing changed: {done.output} is up to date", []
    else:
        headline = f"Wrote {done.output}" if units["converted"] else f"Nothing to convert for {done.output}"
        ignored = f"; {counted(done.ignored, 'file')} ignored" if done.ignored else ""
        samples = [_samples(done.samples) + ignored]
    where = f", on Ray with {counted(done.nodes, 'node')}" if done.engine == "ray" and done.nodes else ""
    lines = [
        f"{headline} ({done.format}, {done.seconds:.1f} s)",
        *_splits(done.splits),
        *samples,
        f"Units: {units['converted']:,} converted, {units['reused']:,} reused{where}",
    ]
    if done.samples["rejected"]:
        lines.append("dsio info lists the rejected samples.")
    if done.samples["duplicates"]:
        lines.append("dsio info --duplicates lists each duplicate, with the sample that stayed.")
    say(*lines, *done.notes, f"Load it with: dsio.load_from_disk({done.output!r})")


def _about_edit(edit: dict[str, Any], is_dry: bool) -> list[str]:
    rows, fragments = counted(edit["rows"], "row"), counted(edit["fragments"], "shard")
    verbs = {"update": "Updated", "delete": "Deleted", "compact": "Compacted"}
    verb = f"Would {edit['operation']}" if is_dry else verbs[edit["operation"]]
    columns = f" ({', '.join(edit['columns'])})" if edit["operation"] == "update" and edit["columns"] else ""
    lines = [f"{verb} {rows}{columns}, {'and' if is_dry else 'which'} {'rewrite' if is_dry else 'rewrote'} {fragments}"]
    if "keys" in edit:
        lines.append(f"Keys: {edit['matched']:,} of {edit['keys']:,} matched")
    return lines


def edited(done: Report, is_dry: bool) -> None:
    if done.edit is None:
        headline = ["Would export to about this:" if is_dry else f"Exported to {done.output} ({done.seconds:.1f} s)"]
        say(*headline, *_splits(done.splits), *done.notes)
    elif is_dry:
        say(*_about_edit(done.edit, is_dry))
    else:
        version = f"{done.output} is at version {done.edit['version']} ({done.seconds:.1f} s)"
        say(*_about_edit(done.edit, is_dry), version, *_splits(done.splits), *done.notes)


def _duration(hours: float) -> str:
    return f"{hours:,.1f} hours" if hours >= 1 else f"{60 * hours:.1f} minutes"


def _stats_row(name: str, told: dict[str, Any]) -> dict[str, str]:
    spread, what = told.get("size") or told.get("length") or told, "length " * ("length" in told)

    def shown(value: Any) -> str:
        return (
            format_bytes(int(value)) if "size" in told else f"{value:.6g}" if isinstance(value, float) else str(value)
        )

    more = [f"{value!s:.30} ({count:,})" for value, count in told.get("common", ())[:_EXAMPLES] if count > 1]
    if "files" in told:
        more = [f"{counted(told['files'], 'file')}, {format_bytes(told['bytes'])}"]
        more += [_duration(told["hours"])] if "hours" in told else []
        more += [f"{told['unreadable']:,} missing or unreadable"] if told["unreadable"] else []
    return {
        "column": name,
        "type": told["type"].partition("(")[0],
        "nulls": f"{told['nulls']:,}",
        "range": f"{what}{shown(spread['min'])} to {shown(spread['max'])}" if "min" in spread else "",
        "quartiles": ", ".join(
            shown(spread["quantiles"][it]) for it in ("0.25", "0.5", "0.75") if "quantiles" in spread
        ),
        "common values, totals": ", ".join(more),
    }


def stats(found: dict[str, Any]) -> None:
    for split, told in found["splits"].items():
        say(f"{split}: {counted(told['rows'], 'row')}")
        rows = [_stats_row(name, column) for name, column in told["columns"].items()]
        table(rows[0] if rows else (), rows)


def info(about: dict[str, Any]) -> None:
    from dsio.table.recipes import as_flags
    from dsio.table.records import Rejection

    lines = [about["path"], *_splits(about["splits"]), *_features(about["features"])]
    lines += [f"{name.capitalize()}: {text:.200}" for name, text in about["info"].items() if isinstance(text, str)]
    if "format" not in about:
        say(*lines, "Format: opened by Hugging Face's files; it has no dsio commit")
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
    lines += [f"Duration of {name}: {_duration(hours)}" for name, hours in about["hours"].items()]
    for cause, samples in about["rejected"].items():
        lines.append(f"Rejected, {cause}: {len(samples):,}")
        for sample in samples[:_EXAMPLES]:
            last_line = sample["reason"].strip().rpartition("\n")[2]
            lines.append(f"  {Rejection(**sample | {'reason': last_line})}")
        if len(samples) > _EXAMPLES:
            lines.append("  … --rejected lists them all")
    say(*lines, *about["notes"])


def rejections(found: Iterable[Rejection], as_lines_of_json: bool) -> None:
    import msgspec

    for it in found:
        if as_lines_of_json:
            print(json.dumps(msgspec.to_builtins(it)))
        else:
            say(str(msgspec.structs.replace(it, reason=it.reason.strip().rpartition("\n")[2])))


def duplicates(found: Iterable[Duplicate], as_lines_of_json: bool) -> None:
    for it in found:
        if as_lines_of_json:
            print(json.dumps({"sample": it.sample, "kept": it.kept}))
        else:
            say(f"{it.sample}: the same as {it.kept}")


def versions(found: list[VersionInfo]) -> None:
    rows = [
        {
            "number": str(version.number),
            "created": version.created,
            "operation": version.operation,
            "rows": f"{version.rows:,}",
            "tags": ", ".join(version.tags),
            "available": "yes" if version.available else "no",
        }
        for version in found
    ]
    table(rows[0], rows)


def verified(found: VerifyReport) -> None:
    checked = f"{counted(found.files, 'file')} ({format_bytes(found.bytes)})"
    if found.referenced:
        checked += f" and {counted(found.referenced, 'referenced file')}"
    if found.ok:
        say(f"OK: {checked}")
        return
    say(*map(str, found.problems), f"{counted(len(found.problems), 'problem')} in {checked}")
    first = "delete the damaged files, and " if any(problem.is_damage for problem in found.problems) else ""
    complain(f"Where no way out is named: {first}run the command that made the dataset again.")


def collected(done: GcReport) -> None:
    summary = f"{'Would remove' if done.dry_run else 'Removed'} {counted(len(done.removed), 'file')}"
    summary += f" ({format_bytes(done.bytes)})"
    if done.aborted_uploads:
        summary += f" and {counted(len(done.aborted_uploads), 'abandoned upload')}"
    say(*done.removed, *done.aborted_uploads, summary)
    for warning in done.warnings:
        complain(f"warning: {warning}")
    if done.too_recent:
        say(f"Left {counted(done.too_recent, 'recent file')} that a running job or reader may need; see --older-than")
