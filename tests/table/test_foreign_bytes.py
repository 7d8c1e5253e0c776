"""No stored file holds bytes of rows that are not in it."""

import decimal

import numpy as np
import pyarrow as pa
import pytest

import dsio
from dsio.formats.scrubbing import has_foreign_bytes, scrubbed
from dsio.storage import Folder
from dsio.table.maintenance.padding import padded_neighbours
from tests.support.build import fragments_of

LEAVES = {
    pa.string(): lambda n: "x" * (n % 5) + str(n),
    pa.large_string(): str,
    pa.binary(): lambda n: bytes([n]) * (n % 4),
    pa.bool_(): lambda n: n % 3 > 0,
    pa.int8(): int,
    pa.float64(): float,
    pa.timestamp("ms"): int,
    pa.decimal128(5, 0): decimal.Decimal,
    pa.null(): lambda n: None,
}


def holders(folder, text):
    return [path.name for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def random_array(random, count, depth):
    """Make a slice of a longer array, whose nulls at every level hide values."""
    before, total = int(random.integers(11)), count + 20
    shape = random.integers(4) if depth else 0
    children = None
    if shape == 0:
        kind = list(LEAVES)[random.integers(len(LEAVES))]
        array = pa.array([LEAVES[kind](int(n)) for n in random.integers(1, 100, total)], kind)
    elif shape == 1:
        children = [random_array(random, total, depth - 1) for _ in range(2)]
        array = pa.StructArray.from_arrays(children, ["a", "b"])
    elif shape == 2:
        children = [random_array(random, 2 * total, depth - 1)]
        array = pa.FixedSizeListArray.from_arrays(children[0], 2)
    else:
        offsets = np.cumsum(random.integers(3, size=total + 1)).astype(np.int32)
        children = [random_array(random, int(offsets[-1]) + 3, depth - 1)]
        array = pa.ListArray.from_arrays(offsets, children[0])
    if array.type != pa.null() and random.integers(2):
        valid = pa.array(random.random(total) < 0.7).buffers()[1]
        own = array.buffers()[1 : array.type.num_buffers]
        array = pa.Array.from_buffers(array.type, total, [valid, *own], children=children)
    return array.slice(before, count)


def test_the_bytes_of_a_scrubbed_batch_follow_from_its_values_alone():
    random = np.random.default_rng(0)
    for _ in range(400):
        dirty = random_array(random, int(random.integers(20)), depth=3)
        rebuilt = pa.array(dirty.to_pylist(), dirty.type)
        batch = scrubbed(pa.record_batch({"a": dirty}))
        batch.validate(full=True)
        assert batch["a"].to_pylist() == dirty.to_pylist()
        assert batch.serialize().equals(scrubbed(pa.record_batch({"a": rebuilt})).serialize()), dirty.type
        assert not has_foreign_bytes(pa.ipc.read_record_batch(batch.serialize(), batch.schema))


def test_media_is_not_copied():
    media = pa.array([{"bytes": b"a" * 1000}, {"bytes": b"b" * 999}, None, {"bytes": b"c"}])
    data = scrubbed(pa.record_batch({"a": media.slice(1, 2)}))["a"].field(0).buffers()[2]
    assert (data.address, data.size) == (media.field(0).buffers()[2].address + 1000, 999)


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_a_saved_selection_and_its_export_hold_no_other_rows(tmp_path, format):
    texts = [f"secret {n:04d}." for n in range(900)]
    table = pa.table({"blob": [bytes(2000)] * 900, "txt": texts, "nested": [[{"txt": text}] for text in texts]})
    dsio.save_to_disk(table, tmp_path / "all")
    dsio.load_from_disk(tmp_path / "all").select(range(3, 502)).save_to_disk(tmp_path / "some/data", format=format)
    dsio.export(tmp_path / "some/data", tmp_path / "some/tars")
    assert [n for n in (2, 3, 501, 502) if holders(tmp_path / "some", texts[n])] == [3, 501]


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_values_that_no_row_shows_are_not_stored(out, format):
    texts, hidden = pa.array(["shown", "secret"]), pa.array([False, True])
    second_is_null = pa.array([True, False]).buffers()[1]
    columns = {
        "text": pa.Array.from_buffers(pa.string(), 2, [second_is_null, *texts.buffers()[1:]]),
        "view": pa.array(["shown, and over twelve bytes"] * 2 + ["secret, and over twelve"], pa.string_view())[:2],
        "number": pa.Array.from_buffers(pa.int64(), 2, [second_is_null, pa.py_buffer(bytes(8) + b"secret..")]),
        "struct": pa.StructArray.from_arrays([texts], ["a"], mask=hidden),
        "list": pa.ListArray.from_arrays([0, 1, 2], texts, mask=hidden),
        "fixed": pa.FixedSizeListArray.from_arrays(texts, 1, mask=hidden),
        "dictionary": pa.DictionaryArray.from_arrays([0, 0], texts),
    }
    dsio.save_to_disk(pa.table(columns), out, format=format, features={"view": dsio.Value("string_view")})
    assert dsio.load_from_disk(out)[:] == pa.table(columns).to_pydict()
    assert holders(out, "secret") == []


def small_shards(out):
    rows = {"blob": [bytes(2000)] * 40, "txt": [f"secret {n:04d}." for n in range(40)]}
    dsio.save_to_disk({"train": pa.table(rows)}, out, shard_size=8000)
    return fragments_of(out)


def test_the_shard_beside_a_deleted_row_does_not_hold_it(out):
    text = f"secret {small_shards(out)[0].rows:04d}."
    assert holders(out, text)
    dsio.delete(out, where=f"txt == '{text}'")
    assert holders(out, text) == []


def test_shards_that_were_stored_with_padding_are_found(out, tmp_path, monkeypatch):
    def neighbours(folder, fragments):
        features = dsio.load_from_disk(folder)["train"].features
        found = padded_neighbours(Folder.at(folder), fragments, {fragments[5].shard.name}, features)
        return {fragment.shard.name.removeprefix("train/") for fragment in found}

    assert neighbours(tmp_path / "clean", small_shards(tmp_path / "clean")) == set()
    monkeypatch.setattr("dsio.table.writer.scrubbed", lambda batch: batch)
    fragments = small_shards(out)
    text = f"secret {sum(fragment.rows for fragment in fragments[:5]):04d}."
    leaking = set(holders(out / "train", text)) - {fragments[5].shard.name.removeprefix("train/")}
    assert leaking and leaking <= neighbours(out, fragments)
