"""Renders a self-contained HTML page that shows a sample of a dataset."""

import math
from importlib import resources
from typing import Any

import jinja2
import numpy as np

from dsio.api.inspecting import describe
from dsio.api.preview.values import preview_value
from dsio.ops.stats import Profiles
from dsio.schema import types
from dsio.schema.types import Array, File, Tensor
from dsio.sizes import counted, format_bytes
from dsio.storage import Folder
from dsio.storage.parallel import in_threads
from dsio.table.opening import open_dataset
from dsio.table.scans.rows import Rows, row_count
from dsio.table.scans.scan import StoredShards
from dsio.values.decode import UNDECODED, MediaAccess, RowDecoder

_REMOTE_RUNS = 4  # Unless rows are memory-mapped, each sampled range costs a batch read, so there are few.
_PLOT_RUNS, _PLOT_RUN_ROWS = 32, 100
_MAX_ROWS_PLOTTED_IN_FULL = 200_000
_MAX_HISTOGRAMS = 12
_MAX_SHARD_BARS = 200
_MAX_SHARDS = 100_000
_MAX_UNITS = 100


def _sample(rows: Rows, runs: int, run_length: int) -> Rows:
    """Sample `runs` evenly spaced ranges of `run_length` consecutive rows, or return all rows if there are fewer."""
    if len(rows) <= runs * run_length:
        return rows
    starts = np.linspace(0, len(rows) - run_length, runs).astype(np.int64)
    return rows.select((starts[:, None] + np.arange(run_length)).ravel())


def _plots(rows: Rows) -> dict[str, Any]:
    """Return the data for the label bar charts and the histograms, from a sample of the rows if the split is large."""
    names = [name for name, feature in rows.features.items() if not types.contains(feature, File | Array | Tensor)]
    narrow = rows.with_columns(names)
    is_cheap = len(rows) <= _MAX_ROWS_PLOTTED_IN_FULL and (rows.shards.is_mapped or rows.shards.size < 2**25)
    sample = narrow if is_cheap else _sample(narrow, _PLOT_RUNS, _PLOT_RUN_ROWS)
    columns = Profiles.of(sample, UNDECODED).to_dict() if names else {}
    labels, histograms = [], []
    for name, stats in columns.items():
        if "common" in stats and (stats["type"].startswith("ClassLabel") or name in ("cls", "label")):
            bars = stats["common"] + ([["none", stats["nulls"]]] if stats["nulls"] else [])
            bars.sort(key=lambda bar: -bar[1])
            labels.append({"name": name, "bars": bars, "more": (stats["distinct"] or 0) - len(stats["common"])})
        elif "histogram" in stats and stats["min"] < stats["max"]:
            histograms.append({"name": name, **stats})
    sampled = len(sample) if len(sample) < len(rows) else 0
    return {"labels": labels, "histograms": histograms[:_MAX_HISTOGRAMS], "sampled": sampled}


def _split_section(rows: Rows, media: MediaAccess, count: int) -> dict[str, Any]:
    features, storage = rows.features, media.storage
    runs = count if rows.shards.is_mapped else min(count, _REMOTE_RUNS)
    sample = _sample(rows, runs, math.ceil(count / runs))
    decoder = RowDecoder(features, media)
    values = [row for chunk in sample.chunks() for row in map(decoder.by_row(chunk), range(row_count(chunk)))]
    sizes = []
    if isinstance(shards := rows.shards, StoredShards):
        sizes = [shards.fragment(number).shard.size for number in range(min(shards.shard_count, _MAX_SHARDS))]
    cells = in_threads(lambda row: [preview_value(row[name], features[name], storage) for name in features], values)
    return {
        "rows": list(zip(map(int, sample.positions), cells, strict=True)),
        **_plots(rows),
        "shard_sizes": sizes[:: max(1, math.ceil(len(sizes) / _MAX_SHARD_BARS))],
        "smallest": min(sizes, default=0),
        "largest": max(sizes, default=0),
    }


def render(folder: Folder, rows_per_split: int, version: str | None) -> str:
    """Return the page's HTML for one version of a dataset, by default the newest."""
    opened = open_dataset(folder, version)
    media = MediaAccess(folder.storage, folder, decode=False)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"bytes": format_bytes, "counted": counted}
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    features = next((split.rows.features for split in opened.splits.values()), {})
    return template.render(
        summary=describe(folder, opened, _MAX_UNITS),
        features={name: types.describe(feature) for name, feature in features.items()},
        splits={name: _split_section(split.rows, media, rows_per_split) for name, split in opened.splits.items()},
    )
