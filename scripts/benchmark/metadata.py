"""How opening and appending follow the number of shards and of versions."""

import statistics
import sys

import msgspec

import dsio
from dsio.storage import Folder
from dsio.table import layout, versions
from dsio.table.files import write_record
from dsio.table.records import Fragment, ManifestRef, StoredFile, StoredSplit
from dsio.table.snapshot import Snapshot
from dsio.table.transactions.transaction import MANIFEST_FRAGMENTS
from scripts.benchmark.measure import Bench, header, row
from tests.support import s3 as s3_server
from tests.support.build import samples, tar, write
from tests.support.proxy import proxied

SHARDS, REAL_SHARD = 1_000_000, 654_321
BATCHES, BATCH_ROWS, BATCH_BYTES = 120, 200, 4_000_000  # as in a shard of 500 MB
APPENDS = 1000


def _make_up(folder: Folder) -> None:
    """Surround the dataset's one real shard with the manifests of shards that do not exist."""
    base = versions.newest(folder)
    (real,) = base.fragments("train")
    rows, offsets = [BATCH_ROWS] * BATCHES, [n * BATCH_BYTES for n in range(BATCHES + 1)]

    def fragment(number: int) -> Fragment:
        name = layout.shard_name("", number, 0, f"{number:020x}", "arrow")
        made_up = Fragment(StoredFile(name, offsets[-1], f"{number:032x}"), sum(rows), rows, offsets, f"{number:020x}")
        return real if number == REAL_SHARD else made_up

    manifests = []
    for start in range(0, SHARDS, MANIFEST_FRAGMENTS):
        fragments = list(map(fragment, range(start, min(SHARDS, start + MANIFEST_FRAGMENTS))))
        name = layout.record_name(layout.MANIFESTS, 2, base.version.id, len(manifests))
        manifests.append(ManifestRef.of(fragments, write_record(folder, name, fragments)))
    version = msgspec.structs.replace(base.version, number=2, splits={"train": StoredSplit(manifests, "made up")})
    versions.create(folder, version)
    versions.mark_settled(Snapshot(folder, version))


def shards(bench: Bench) -> None:
    bench.clear()
    dsio.save_to_disk([{"n": 7}], bench.out)
    _make_up(Folder.at(bench.out))
    read = f"""
import dsio
data = dsio.load_from_disk({str(bench.out)!r})
assert len(data) == {(SHARDS - 1) * BATCHES * BATCH_ROWS + 1}
assert data[{REAL_SHARD * BATCHES * BATCH_ROWS}] == {{"n": 7}}
"""
    header(f"{SHARDS:,} shards, whole process", "Time and memory", "Target")
    row("`import dsio` alone", bench.best(None, [sys.executable, "-c", "import dsio"], 5, lambda: None), "")
    size = (bench.out / layout.NEWEST).stat().st_size
    opened = bench.best(None, [sys.executable, "-c", read], 5, lambda: None)
    row(f"opened (a version of {size / 1e3:.0f} kB), and a row read", opened, "0.5 s, 150 MB")
    bench.clear()


def appends(bench: Bench) -> None:
    bench.clear()
    header("Requests of an append to S3", "The 10th", "The 1,000th", "Mean of 9 to 16", "Mean of 993 to 1,000", "Most")
    with s3_server.running(bench.out) as server, proxied(server) as proxy:
        bucket = server.bucket()

        def rows(number: int, **options: object) -> None:
            dsio.save_to_disk([{"n": number}], f"{bucket}/rows", **options)

        def one_tar(number: int, **options: object) -> None:
            source = write(bench.out.parent / "source", {f"{number:04d}.tar": tar(samples([number]))})
            dsio.convert(source / f"{number:04d}.tar", f"{bucket}/tars", **options)

        for shown, append in (("a row", rows), ("a tar", one_tar)):
            counts = []
            for number in range(APPENDS):
                proxy.requests.clear()
                append(number, mode="append", storage_options=proxy.options)
                counts.append(len(proxy.requests))
            means = (f"{statistics.mean(some):.1f}" for some in (counts[8:16], counts[-8:]))
            row(shown, counts[9], counts[-1], *means, max(counts[1:]))
