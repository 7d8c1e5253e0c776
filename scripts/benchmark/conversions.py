"""Whole conversions beside the peers and a plain copy, with a check that they hold the same rows."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

import dsio
from scripts.benchmark.measure import DSIO, Bench, header, row
from tests.support import s3 as s3_server

PEER = [sys.executable, Path(__file__).with_name("peer.py")]
TAR_COLUMNS = ["__key__", "jpg", "json", "txt"]
# The corpus, its kind, dsio's flags, the columns to compare, and each peer with the least ratio that dsio aims for.
JOBS = [
    ("tar_images", "tar", [], TAR_COLUMNS, {"HF": 10}),
    ("tar_small", "tar", [], ["__key__", "cls", "txt"], {"HF": 15}),
    ("tar_images", "tar", ["--format", "parquet", "--engine", "ray"], TAR_COLUMNS, {"Ray Data": 5}),
    ("folder_images", "image", ["--media", "embed"], ["image"], {"Daft": 1.5, "HF": 14}),
    (
        "folder_robot",
        "video",
        [],
        ["video", "observation.state", "episode_index", "frame_index", "next.reward"],
        {"HF": 30},
    ),
]


def _comparable(name: str, value: Any) -> bytes:
    """Ray Data and Daft store plain bytes, and Ray Data puts the tar's path before the key."""
    if isinstance(value, dict) and "bytes" in value:
        return value["bytes"] or value["path"].encode()
    if name == "json":
        return json.dumps(json.loads(value) if isinstance(value, bytes) else value, sort_keys=True).encode()
    return (
        value
        if isinstance(value, bytes)
        else str(value).rpartition("/")[2].encode()
        if name == "__key__"
        else str(value).encode()
    )


def digest(batches: Iterable[pa.RecordBatch], columns: list[str]) -> tuple[int, int]:
    """The number of rows, and a sum of their hashes, which does not depend on their order."""
    hashes = [
        xxhash.xxh3_64_intdigest(b"\0".join(_comparable(*cell) for cell in values.items()))
        for batch in batches
        for values in batch.select(columns).to_pylist()
    ]
    return len(hashes), sum(hashes)


def stored_batches(out: Path) -> Iterator[pa.RecordBatch]:
    for path in (out if out.exists() else out.with_suffix(".cache")).rglob("*.*"):
        if path.suffix == ".arrow":
            yield from pa.ipc.open_stream(pa.memory_map(str(path)))
        elif path.suffix == ".parquet":
            yield from pq.ParquetFile(path).iter_batches(1000)


def peers(bench: Bench, only: str | None = None) -> None:
    header("Job", "dsio", "Share of `cp -r`'s speed", "Peer", "Ratio", "Target")
    for name, kind, flags, columns, targets in (job for job in JOBS if only in (None, *job[-1])):
        source = bench.corpus(name)
        copy = bench.best(source, ["cp", "-r", source, bench.out])
        ours = bench.convert(name, *flags)
        rows = digest(stored_batches(bench.out), columns)
        for peer, target in targets.items():
            theirs = bench.best(source, [*PEER, peer, kind, source, bench.out], runs=2)
            if digest(stored_batches(bench.out), columns) != rows:
                raise SystemExit(f"{peer} and dsio hold different rows for {name}")
            job, share = (
                f"`{' '.join([name, *flags])}`, {rows[0]:,} rows",
                f"{copy.seconds / ours.seconds:.0%} of {copy.seconds:.2f} s",
            )
            row(job, ours, share, f"{peer} {theirs}", f"{theirs.seconds / ours.seconds:.1f}x", f"{target}x")


def s3(bench: Bench) -> None:
    bench.clear()
    with s3_server.running(bench.out) as server:
        bucket = server.bucket()
        source, out = server.upload(bench.corpus("tar_images"), f"{bucket}/in"), f"{bucket}/out"

        def clear() -> None:
            with suppress(FileNotFoundError):
                server.fs.rm(out, recursive=True)
            os.sync()

        theirs = bench.best(None, [*PEER, "s3fs", "", source, out], 2, clear, **server.environment)
        ours = bench.best(None, [*DSIO, "convert", source, out], 2, clear, **server.environment)
        rows = len(dsio.load_from_disk(out, storage_options=server.options)["train"])
    header("Job", "dsio", "Streaming through s3fs", "Share of its speed", "Target")
    row(
        f"`tar_images`, {'MinIO to MinIO' if server.is_minio else 'on moto'}, {rows:,} rows",
        ours,
        theirs,
        f"{theirs.seconds / ours.seconds:.0%}",
        "70%",
    )
