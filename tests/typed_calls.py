"""Checks the public functions' typed keyword arguments. mypy reads this file, and reports an unused `type: ignore`."""

from pathlib import Path

import dsio


def right_calls() -> None:
    dsio.convert("raw", "out", format="parquet", shard_size="1GB", filters=["x > 1"], holdout={"test": 0.1})
    dsio.convert(Path("raw"), "out", metadata={"train": Path("train.csv")}, features=dsio.Features(), workers=None)
    dsio.update("out", table="fixes.csv", on="id", delimiter=";", dry_run=True)


def wrong_calls() -> None:
    dsio.convert("raw", "out", shard_sise=1)  # type: ignore[call-arg]
    dsio.convert("raw", "out", workers="2")  # type: ignore[arg-type]
    dsio.load_dataset("raw", dry_run=True)  # type: ignore[call-arg]
    dsio.save_to_disk([], "out", delimiter=";")  # type: ignore[call-arg]
    dsio.compact("out", image="png")  # type: ignore[call-arg]
