"""Results for people. Text from the data is never markup, and never steers the terminal."""

import json
import sys
from collections.abc import Iterable
from typing import Any

from dsio.features import schema, types
from dsio.pipeline.report import Report
from dsio.reader.verify import VerifyReport
from dsio.sizes import counted, format_bytes, printable
from dsio.store.gc import GcReport
from dsio.store.records import Rejection

_CELL_CHARACTERS = 120
_EXAMPLES = 3


def say(*lines: str) -> None:
    print("\n".join(printable(line) for line in lines))


def complain(message: str) -> None:
    print(printable(message, keep="\n"), file=sys.stderr)


def as_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def table(names: Iterable[str], rows: list[dict[str, str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    def cell(text: str) -> Text:
        return Text(printable(text[:_CELL_CHARACTERS] + "…" * (len(text) > _CELL_CHARACTERS)), overflow="fold")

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
    return [
        "Features:",
        *_aligned({name: types.describe(feature) for name, feature in schema.Features(described).items()}),
    ]


def _samples(counts: dict[str, int]) -> str:
    return "Samples: " + ", ".join(f"{count:,} {name}" for name, count in counts.items())


def report(done: Report) -> None:
    if plan := done.plan:
        say(
            f"Would write about {format_bytes(plan['expected_bytes'])} of {done.format} to {done.output}, "
            f"on the {done.engine} engine",
            *_aligned({split: counted(units, "unit") for split, units in plan["units"].items()}),
            *_features(plan["features"]),
            "First rows:",
        )
        table(plan["features"], plan["rows"])
        return
    units = done.units
    headline = f"Wrote {done.output}" if units["converted"] else f"Nothing to convert for {done.output}"
    say(
        f"{headline} ({done.format}, {done.seconds:.1f} s)",
        *_splits(done.splits),
        _samples(done.samples) + f"; {counted(done.ignored, 'file')} ignored" * bool(done.ignored),
        f"Units: {units['converted']:,} converted, {units['reused']:,} reused"
        + (f", on Ray with {counted(done.nodes, 'node')}" if done.engine == "ray" and done.nodes else ""),
        *["dsio info lists the rejected samples."] * bool(done.samples["rejected"]),
        *done.notes,
        f"Load it with: dsio.load_from_disk({done.output!r})",
    )


def info(about: dict[str, Any]) -> None:
    lines = [about["path"], *_splits(about["splits"]), *_features(about["features"])]
    lines += [f"{name.capitalize()}: {text:.200}" for name, text in about["info"].items() if isinstance(text, str)]
    if "format" not in about:
        say(*lines, "Format: opened by Hugging Face's files; it has no dsio commit")
        return
    lines += [
        f"Format: {about['format']}, format version {about['format_version']}; commit {about['commit']}, "
        f"by dsio {about['dsio_version']} at {about['created']}",
        f"Sources: {', '.join(about['sources'][:5])}{', …' * (len(about['sources']) > 5)}",
        _samples(about["samples"]),
    ]
    for cause, samples in about["rejected"].items():
        lines.append(f"Rejected, {cause}: {len(samples):,}")
        lines += [
            f"  {Rejection(**it | {'reason': it['reason'].strip().splitlines()[-1]})}" for it in samples[:_EXAMPLES]
        ]
        lines += ["  … --json lists them all"] * (len(samples) > _EXAMPLES)
    say(*lines, *about["notes"])


def verified(found: VerifyReport) -> None:
    checked = (
        f"{counted(found.files, 'file')} ({format_bytes(found.bytes)})"
        + f" and {counted(found.referenced, 'referenced file')}" * bool(found.referenced)
    )
    if found.ok:
        say(f"OK: {checked}")
        return
    say(*map(str, found.problems), f"{counted(len(found.problems), 'problem')} in {checked}")
    complain("To repair it, delete the damaged files and run the command that made the dataset again.")


def collected(done: GcReport) -> None:
    uploads = f" and {counted(len(done.aborted_uploads), 'abandoned upload')}" * bool(done.aborted_uploads)
    say(
        *done.removed,
        *done.aborted_uploads,
        f"{'Would remove' if done.dry_run else 'Removed'} {counted(len(done.removed), 'file')} "
        f"({format_bytes(done.bytes)}){uploads}",
        *[f"Left {counted(done.too_recent, 'recent file')} that a running job may need; see --older-than"]
        * bool(done.too_recent),
    )
