import json

import duckdb
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dsio
from tests.support.build import fragments_of, numbered_tars

RANDOM = np.random.default_rng(0)
TABLES = {
    "uneven bytes": pa.table(
        {"x": [RANDOM.bytes(size) for size in RANDOM.choice([9, 900, 30_000, 150_000], 200, p=[0.5, 0.3, 0.18, 0.02])]}
    ),
    "small numbers": pa.table({f"c{n}": RANDOM.integers(-128, 127, 20_000, np.int8) for n in range(30)}),
    "long text": pa.table({"x": [[RANDOM.bytes(1500).hex()] for _ in range(300)]}),
}


@pytest.mark.parametrize("format", ["arrow", "parquet"])
@pytest.mark.parametrize("name", TABLES)
def test_only_one_oversized_row_passes_the_ceiling(out, format, name):
    table = TABLES[name]
    dsio.save_to_disk(iter(table.to_batches(77)), out, format=format, shard_size="100kB")
    data = dsio.load_from_disk(out)
    fragments = fragments_of(out)
    assert all((out / it.shard.name).stat().st_size <= 100_000 or it.rows == 1 for it in fragments)
    assert np.mean([it.shard.size for it in fragments]) > 50_000
    assert data.to_arrow().equals(table)


def test_parquet_is_for_every_reader(source, out):
    dsio.convert(numbered_tars(source, 3), out, format="parquet", shard_size=9000)
    dsio.convert(source, out, format="parquet", shard_size=8000, mode="overwrite")
    pattern = str(out / "train/*.parquet")
    assert [row[0] for row in duckdb.sql(f"select cls from '{pattern}'").fetchall()] == list(range(15))
    assert polars.read_parquet(pattern)["cls"].to_list() == list(range(15))
    group = pq.read_metadata(next(out.glob("train/*.parquet"))).row_group(0)
    chunks = {group.column(n).path_in_schema: group.column(n) for n in range(group.num_columns)}
    media, number = chunks["png.bytes"], chunks["cls"]
    assert (media.compression, media.has_dictionary_page, media.is_stats_set, media.has_offset_index) == (
        "UNCOMPRESSED",
        False,
        False,
        True,
    )
    assert number.is_stats_set


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_an_empty_split_is_one_shard_with_a_schema(out, hf, format):
    report = dsio.save_to_disk({"train": [{"n": 1}], "test": []}, out, format=format)
    assert (report.splits["test"]["shards"], dsio.load_from_disk(out)["test"][:]) == (1, {"n": []})
    if format == "arrow":
        assert hf.load_from_disk(str(out))["test"].column_names == ["n"]
    else:
        assert hf.load_dataset(str(out))["train"][:] == {"n": [1]}


def test_the_fingerprint_follows_the_content(out):
    seen = []
    for value in (1, 2, 1):
        dsio.save_to_disk([{"n": value}], out, mode="overwrite")
        seen.append(json.loads((out / "state.json").read_text())["_fingerprint"])
    assert seen[0] == seen[2] != seen[1]


def test_derived_files_follow_a_change_of_layout(out, hf):
    dsio.save_to_disk([{"n": 1}], out)
    hf.load_from_disk(str(out)).map(lambda row: row)
    dsio.save_to_disk({"a": [{"n": 2}]}, out, mode="overwrite", format="parquet")
    card = out / "README.md"
    card.write_text(card.read_text().replace("---\n", "---\nlicense: mit\n", 1) + "My notes\n")
    dsio.save_to_disk({"b": [{"n": 3}]}, out, mode="overwrite", format="arrow")
    assert hf.load_from_disk(str(out))["b"][:] == {"n": [3]}
    assert (list(out.glob("a/*")), len(list(out.glob("cache-*")))) == ([], 1)
    assert ("license: mit" in card.read_text(), "My notes" in card.read_text(), "configs" in card.read_text()) == (
        True,
        True,
        False,
    )


def test_text_from_the_data_stays_text_in_the_card(out, hf):
    names = ["no", "a: b\n---\nconfigs: []", "!!python/object", "007"]
    dsio.save_to_disk([{names[1]: 3}], out, format="parquet", features={names[1]: dsio.ClassLabel(names)})
    assert hf.load_dataset(str(out))["train"].features[names[1]].names == names
