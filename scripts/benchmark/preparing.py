"""Shuffling, deduping and transcoding."""

import pyarrow.compute as pc
import pyarrow.parquet as pq

import dsio
from scripts.benchmark.conversions import PEER
from scripts.benchmark.measure import DSIO, Bench, header, row, timed
from tests.support import s3 as s3_server
from tests.support.proxy import proxied


def shuffle(bench: Bench) -> None:
    bench.clear()
    header("Shuffled, from S3 to S3", "Time, memory", "Bytes moved", "Requests", "Smallest and largest shard")
    with s3_server.running(bench.out) as server:
        for name in ("small_tar_images", "tar_images"):
            bucket = server.bucket()
            dsio.convert(bench.corpus(name), f"{bucket}/raw", storage_options=server.options)
            command = [*DSIO, "convert", f"{bucket}/raw", f"{bucket}/out", "--shuffle", 0]
            timing = timed(command, **server.environment)
            server.fs.rm(f"{bucket}/out", recursive=True)
            with proxied(server) as proxy:
                timed(command, **server.environment | {"AWS_ENDPOINT_URL": proxy.options["endpoint_url"]})
            server.fs.invalidate_cache()
            sizes = [it["size"] / 1e6 for it in server.fs.ls(f"{bucket}/out/train", True) if "data-" in it["name"]]
            moved = (proxy.uploaded + proxy.downloaded) / 1e6 / sum(sizes)
            spread = f"{min(sizes):.0f} and {max(sizes):.0f} MB"
            row(f"{sum(sizes):,.0f} MB", timing, f"{moved:.2f}x", f"{len(proxy.requests):,}", spread)
            server.fs.rm(bucket, recursive=True)


def dedupe(bench: Bench) -> None:
    header("Keys, in one process", "Time, memory", "Dropped")
    for name in ("1m_keys", "10m_keys"):
        timing = bench.convert(name, "--dedupe", "url", "--engine", "local", runs=1)
        urls, kept = pq.read_table(bench.corpus(name))["url"], len(dsio.load_from_disk(bench.out)["train"])
        if kept != pc.count_distinct(urls).as_py():
            raise SystemExit(f"{name} gives {kept:,} rows, which is not the number of its distinct keys")
        row(f"{len(urls):,}", timing, f"{len(urls) - kept:,}")


def resize(bench: Bench) -> None:
    header("`--image jpeg,max_side=128`", "dsio", "Peer", "Ratio")
    for name, rows, runs in (("small_tar_images", 8000, 3), ("tar_images", 80_000, 1)):
        source, ours = bench.corpus(name), bench.convert(name, "--image", "jpeg,max_side=128", runs=runs)
        train = dsio.load_from_disk(bench.out)["train"]
        if (len(train), train[-1]["jpg"].size) != (rows, (128, 128)):
            raise SystemExit(f"{name} does not give {rows:,} small pictures")
        for peer in ("Pillow", "HF map"):
            theirs = bench.best(source, [*PEER, peer, "", source, bench.out], runs=runs)
            row(f"{rows:,} pictures", ours, f"{peer} {theirs}", f"{theirs.seconds / ours.seconds:.2f}x")
