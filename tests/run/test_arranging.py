"""Dedupe, holdout and shuffle."""

import json
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dsio
from dsio.ops.arrange.dedupe import FindDuplicates
from dsio.ops.arrange.shuffle import Gather
from dsio.ops.exchange import sorted_files
from dsio.ops.exchange.sorted_files import KEYS, Sizing, SortedReader, SortedWriter, equal_spans
from dsio.storage import Folder
from dsio.values import hashing
from tests.support.build import (
    UNIT,
    assert_tidy,
    classes,
    fragments_of,
    jsonl,
    numbered_tars,
    png,
    rows_of,
    run,
    samples,
    snapshot,
    tar,
    video,
    write,
)
from tests.support.proxy import proxied


def column(out, name, **options):
    return {split: list(rows[name]) for split, rows in dsio.load_from_disk(out, decode=False, **options).items()}


def saved(rows, out, **options):
    dsio.save_to_disk({"train": rows}, out, engine="local", **options)
    return dsio.load_from_disk(out, decode=False)


def duplicates_of(out):
    return [json.loads(line) for line in run("info", out, "--duplicates", "--json").stdout.splitlines()]


def assert_even(out, split="train"):
    sizes = [fragment.shard.size for fragment in fragments_of(out, split)]
    assert len(sizes) > 2
    assert max(sizes) < 2.2 * min(sizes), sizes


@settings(max_examples=30)
@given(
    st.lists(st.lists(st.integers(0, KEYS - 1) | st.integers(0, 3), max_size=30), max_size=4),
    st.integers(1, 40),
    st.integers(1, 5),
)
def test_spans_of_an_exchange_give_each_record_once_in_order(tmp_path_factory, batches, cells, parts):
    folder, schema = Folder.at(tmp_path_factory.mktemp("x")), pa.schema([("key", pa.int64()), ("text", pa.string())])
    writer, records = SortedWriter(folder, "part", Sizing(600, cells)), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sorted_files, "_MIN_CELL_BYTES", 1)
        for keys in batches:
            new = [{"key": key, "text": str(len(records) + number)} for number, key in enumerate(keys)]
            writer.add(pa.RecordBatch.from_pylist(new, schema))
            records += new
        writer.flush()
    found = []
    for span in equal_spans(range(KEYS), parts):
        reader = SortedReader(folder, writer.files, span, lambda file: schema, 500)
        found += [
            row for half in equal_spans(span, 2) for cell in reader.read(half) for row in cell.records.to_pylist()
        ]
    assert sorted(found, key=lambda it: it["key"]) == sorted(records, key=lambda it: it["key"])


class TestShuffle:
    @pytest.mark.parametrize("format", ["arrow", "parquet"])
    def test_every_row_is_there_once_in_even_shards(self, source, out, tmp_path, hf, format):
        dsio.convert(numbered_tars(source, 12, rows=40, side=16), tmp_path / "plain")
        dsio.convert(source, out, shuffle=0, shard_size=60_000, format=format)
        order = list(classes(out))
        assert order != sorted(order)
        assert sorted(rows_of(out), key=lambda row: row["cls"]) == rows_of(tmp_path / "plain")
        theirs = hf.load_from_disk(str(out)) if format == "arrow" else hf.load_dataset(str(out))
        assert list(theirs["train"]["cls"]) == order
        assert max(fragment.shard.size for fragment in fragments_of(out)) <= 60_000
        assert_even(out)
        assert_tidy(out)

    def test_the_order_follows_only_the_seed(self, source, tmp_path):
        numbered_tars(source, 6, rows=20)
        moved = shutil.copytree(source, tmp_path / "elsewhere")
        ways = [{}, {"shard_size": UNIT, "workers": 1}, {"format": "parquet", "shard_size": 2 * UNIT}, {"shuffle": 8}]
        orders = []
        for number, options in enumerate(ways):
            dsio.convert(moved if number % 2 else source, tmp_path / str(number), **{"shuffle": 7} | options)
            orders.append(list(classes(tmp_path / str(number))))
        assert orders[0] == orders[1] == orders[2] != orders[3]

    def test_a_list_a_table_and_a_stored_dataset_get_one_order(self, tmp_path):
        rows = [{"n": n} for n in range(3000)]
        write(tmp_path, {"source/rows.jsonl": jsonl(rows)})
        saved(rows, tmp_path / "plain")
        dsio.convert(tmp_path / "plain", tmp_path / "stored", shuffle=1, shard_size=8000)
        order = list(saved(rows, tmp_path / "list", shuffle=1)["train"]["n"])
        assert list(saved(pa.Table.from_pylist(rows), tmp_path / "table", shuffle=1)["train"]["n"]) == order
        assert column(tmp_path / "stored", "n") == {"train": order}
        for size in (8000, 10**6):
            dsio.convert(tmp_path / "source", tmp_path / str(size), shuffle=1, shard_size=size)
        assert column(tmp_path / "8000", "n") == column(tmp_path / "1000000", "n")

    def test_the_order_is_uniform(self, source, tmp_path):
        """Each tar has the same keys and pictures. The limits are those of chi-squared at p = 0.001."""
        count, tenths, neighbours = 2000, np.zeros((10, 10)), np.zeros((10, 10))
        for t in range(10):
            write(source, {f"{t}.tar": tar([(f"{n}.cls", str(200 * t + n)) for n in range(200)])})
        triples = Counter()
        for seed in range(5):
            dsio.convert(source, tmp_path / str(seed), shuffle=seed, shard_size=100_000)
            order = np.array(classes(tmp_path / str(seed)))
            np.add.at(tenths, (order // 200, np.arange(count) // 200), 1)
            np.add.at(neighbours, (order[::2] % 200 // 20, order[1::2] % 200 // 20), 1)
            triples.update(map(tuple, np.argsort(np.argsort(order)[:1998].reshape(-1, 3))))

        def chi_squared(counts):
            return ((counts - counts.mean()) ** 2 / counts.mean()).sum()

        assert chi_squared(tenths) < 148
        assert chi_squared(neighbours) < 148
        assert (len(triples), chi_squared(np.array(list(triples.values()))) < 20.5) == (6, True)

    def test_equal_rows_and_a_maps_rows_do_not_stay_together(self, out):
        def rows(shard):
            return ({"n": n} for n in range(50))

        order = saved(dsio.generate(rows, 4), out, map=lambda row: [row] * 3, shuffle=0)["train"]["n"]
        assert (len(order), np.mean(np.diff(order) == 0) < 0.06) == (600, True)

    def test_groups_stay_whole_and_in_one_shard(self, out):
        rows = pa.Table.from_pylist([{"episode": n // 7, "n": n, "pad": "x" * 500} for n in range(700)])
        order = np.array(saved(rows, out, shuffle=0, keep_together="episode", shard_size=UNIT)["train"]["n"])
        assert (order.reshape(-1, 7) == order[::7, None] + np.arange(7)).all()
        assert list(order[::7]) != sorted(order[::7]) == list(range(0, 700, 7))
        assert {fragment.rows % 7 for fragment in fragments_of(out)} == {0}

    def test_large_rows_and_many_pieces(self, out, monkeypatch):
        monkeypatch.setattr(sorted_files, "_MAX_BUFFER_BYTES", 10**6)
        rows = [{"n": n, "data": bytes([n]) * (400_000 if n % 2 else 300_000)} for n in range(30)]
        assert sorted(saved(rows, out, shuffle=0)["train"], key=lambda row: row["n"]) == rows

    @pytest.mark.parametrize("options", [{"shuffle": 0}, {"dedupe": "json.n"}, {"holdout": "test=30%"}])
    def test_units_with_other_types_are_reconciled(self, convert, options):
        values = [{"n": 0, "a": 1, "b": 1}, {"n": 1, "a": 1.5, "b": 2.5}, {"n": 2, "b": "text", "c": [1]}]
        files = {f"{n}.tar": tar([(f"{n}.json", it), (f"{n}.png", png(n, 90))]) for n, it in enumerate(values)}
        plain, arranged = convert(files, shard_size=UNIT), convert(files, shard_size=UNIT, **options)
        assert arranged.features == plain.features
        rows = [row for split in arranged.data for row in rows_of(arranged.data, split)]
        assert sorted(rows, key=lambda row: row["json"]["n"]) == plain.rows

    @pytest.mark.parametrize("options", [{"shuffle": 0}, {"dedupe": "n", "holdout": "test=30%"}])
    def test_copied_media_stays_on_record(self, convert, options):
        rows = [{"file_name": f"{n % 3}.mp4", "n": n % 25} for n in range(30)]
        files = {"metadata.jsonl": jsonl(rows)} | {f"{n}.mp4": video(n) for n in range(3)}
        result = convert(files, media="copy", **options)
        assert all(row["video"] == video(row["n"] % 3) for row in result.rows if "dedupe" in options or row["n"] > 4)
        assert_tidy(result.out)
        next((result.out / "media").iterdir()).unlink()
        assert not dsio.verify(result.out).ok

    def test_damaged_scratch_is_never_stored(self, source, out, monkeypatch):
        def damage(stage, task, attempt):
            file = min(out.rglob("*.sorted"))
            file.write_bytes(file.read_bytes().replace(b"IDAT", b"IDAX"))
            return gather(stage, task, attempt)

        gather = Gather.__call__
        with monkeypatch.context() as patch:
            patch.setattr(Gather, "__call__", damage)
            with pytest.raises(dsio.DsioError, match="is damaged"):
                dsio.convert(numbered_tars(source, 3), out, shuffle=0, shard_size=UNIT, workers=1)
        assert dsio.convert(source, out, shuffle=0, shard_size=UNIT).units == {"total": 3, "converted": 1, "reused": 2}
        assert {row["png"] for row in rows_of(out)} == {png(n) for n in range(15)}


class TestOnAStore:
    @pytest.fixture
    def stored(self, s3, source):
        url = f"{s3.bucket()}/raw"
        dsio.convert(numbered_tars(source, 16, rows=50, side=64), url, shard_size="1MB", storage_options=s3.options)
        return url

    def traffic(self, s3, stored, job):
        """As a multiple of the dataset."""
        with proxied(s3) as proxy:
            report = job(stored.replace("/raw", "/out"), proxy.options)
        return (proxy.uploaded + proxy.downloaded) / sum(split["bytes"] for split in report.splits.values())

    def test_a_shuffle_reads_and_writes_twice(self, s3, stored):
        def job(out, options):
            return dsio.convert(
                stored, out, shuffle=0, source_options=options, storage_options=options, shard_size="2MB"
            )

        assert self.traffic(s3, stored, job) < 4.5

    def test_deduping_moves_no_media_again(self, s3, stored):
        def job(out, options):
            return dsio.convert(stored, out, dedupe="png", source_options=options, storage_options=options)

        assert self.traffic(s3, stored, job) < 2.2

    def test_a_shuffled_view_is_saved_through_the_exchange(self, s3, stored):
        def job(out, options):
            view = dsio.load_from_disk(stored, storage_options=options)["train"].shuffle(3).select([*range(800), 5])
            return view.save_to_disk(out, storage_options=options, shard_size="2MB")

        assert self.traffic(s3, stored, job) < 4.5
        order = list(dsio.load_from_disk(stored, storage_options=s3.options)["train"].shuffle(3)["cls"])
        copy = dsio.load_from_disk(stored.replace("/raw", "/out"), storage_options=s3.options, decode=False)
        assert [(row["cls"], row["png"]["bytes"]) for row in copy] == [(n, png(n, 64)) for n in [*order, order[5]]]

    def test_a_damaged_shard_is_not_shuffled_in(self, s3, stored, out):
        folder = Folder.at(stored, s3.options)
        name = min(name for name in folder.files() if name.endswith(".arrow"))
        folder.write(name, folder.read(name).replace(b"IDAT", b"IDAX"))
        with pytest.raises(dsio.DsioError, match=f"{name} is damaged"):
            dsio.convert(stored, out, shuffle=0, source_options=s3.options)


class TestDedupe:
    @pytest.mark.parametrize(
        "more", [{}, {"shuffle": 0}, {"holdout": "test=20%"}, {"holdout": "test=20%", "shuffle": 0}]
    )
    def test_the_first_row_stays_and_the_others_are_on_record(self, source, out, more):
        pictures = np.random.default_rng(0).integers(0, 150, 400).tolist()
        for t in range(10):
            numbers = range(40 * t, 40 * t + 40)
            members = [it for n in numbers for it in ((f"{n}.png", png(pictures[n], 24)), (f"{n}.cls", str(n)))]
            write(source, {f"{t}.tar": tar(members)})
        report = dsio.convert(source, out, dedupe="png", shard_size=90_000, **more)
        firsts = sorted(map(pictures.index, set(pictures)))
        kept = [n for listed in column(out, "cls").values() for n in listed]
        assert (sorted(kept) if more else kept) == firsts
        gone = 400 - len(firsts)
        assert report.samples == {
            "read": 400,
            "written": len(firsts),
            "filtered": gone,
            "rejected": 0,
            "added": 0,
            "duplicates": gone,
        }
        names = [f"{source}/{n // 40}.tar, {n}" for n in range(400)]
        expected = {names[n]: names[pictures.index(pictures[n])] for n in range(400) if n not in firsts}
        assert {it["sample"]: it["kept"] for it in duplicates_of(out)} == expected
        assert_even(out)
        assert_tidy(out)

    def test_hashes_in_many_pieces(self, out, monkeypatch):
        monkeypatch.setattr(sorted_files, "_MAX_BUFFER_BYTES", 20_000)
        values = [0 if n % 2 else n % 1300 for n in range(4000)]
        data = saved(pa.table({"value": values, "n": range(4000)}), out, dedupe="value", shard_size=8000)
        assert list(data["train"]["n"]) == sorted(map(values.index, set(values)))
        assert len(duplicates_of(out)) == 4000 - 650

    @pytest.mark.parametrize(
        ("first", "later", "kept"),
        [
            ([None, None, "a", ""], [None, "a", "A", ""], [0, 1, 2, 3, 4, 6]),
            ([1, 2**53], [1.0, 1.5, float("nan"), float("nan")], [0, 1, 3, 4, 5]),
            ([{"a": 1}, {"a": 2}], [{"a": 1, "b": None}, {"a": 1, "b": "x"}], [0, 1, 3]),
            ([1, "1", [1]], ["1", True, [1]], [0, 1, 2, 4]),
            ([np.arange(3), np.arange(3)], [np.arange(3), np.arange(1, 4)], [0, 3]),
        ],
    )
    def test_values_are_equal_whatever_their_type_was_widened_to(self, out, first, later, kept):
        rows = [{"value": value, "n": n} for n, value in enumerate(first + later)]
        saved(rows[: len(first)], out, dedupe="value")
        assert list(saved(rows[len(first) :], out, dedupe="value", mode="append")["train"]["n"]) == kept

    @pytest.mark.parametrize("first", [{"dedupe": "image"}, {}, {"dedupe": "label"}, {"media": "copy"}])
    @pytest.mark.parametrize("media", ["embed", "reference"])
    def test_an_append_drops_what_the_dataset_has(self, source, out, first, media):
        write(source, {"old/a/1.png": png(1), "old/b/2.png": png(2)})
        write(source, {"new/a/3.png": png(2), "new/b/4.png": png(4), "new/b/5.png": png(4)})
        dsio.convert(source / "old", out, **first)
        report = dsio.convert(source / "new", out, dedupe="image", mode="append", media=media)
        assert (report.samples["duplicates"], report.splits["train"]["rows"]) == (2, 3)
        assert_tidy(out)

    def test_an_append_of_only_duplicates(self, source, out):
        dsio.convert(numbered_tars(source / "a", 1), out, dedupe="png")
        write(source, {"b/other.tar": tar(samples(range(4)))})
        assert dsio.convert(source / "b", out, mode="append").samples["duplicates"] == 4
        write(source, {"c/third.tar": tar(samples(range(3)))})
        dsio.convert(source / "c", out, mode="append", recipe=False)
        assert classes(out) == [*range(5), *range(3)]

    def test_labels_count_by_name_and_segments_by_stretch(self, convert, out):
        rows = [{"file_name": "a.mp4", "start": start, "length": 0.2} for start in (0, 0.5, 0)]
        files = {"a.mp4": video(1), "metadata.jsonl": jsonl(rows)}
        assert list(convert(files, segment="start,length", dedupe="video").column("start")) == [0, 0.5]
        for names in (["cat", "dog"], ["dog", "eel"]):
            labelled = dsio.Dataset.from_dict({"label": [0, 1]}, features={"label": dsio.ClassLabel(names)})
            data = saved(labelled, out, dedupe="label", mode="append")
        assert list(data["train"]["label"]) == [0, 1, 2]

    def test_the_record_outlives_an_edit(self, source, out):
        dsio.convert(write(source, {"0.tar": tar(samples([1, 2])), "1.tar": tar(samples([1]))}), out, dedupe="png")
        dsio.save_to_disk(dsio.load_from_disk(out), out, mode="overwrite", filters="cls == 1")
        write(source, {"2.tar": tar(samples([1, 3]))})
        dsio.convert(source, out, dedupe="png")
        assert (classes(out), len(duplicates_of(out))) == ([1, 3], 2)
        assert_tidy(out)


class TestHoldout:
    def test_shares_and_order(self, source, out):
        for t in range(8):
            write(source, {f"{t}.tar": tar([(f"{n}.cls", str(n)) for n in range(500 * t, 500 * t + 500)])})
        dsio.convert(source, out, holdout="validation=5%,test=10%", shard_size=600_000)
        found = column(out, "cls")
        assert list(found) == ["train", "validation", "test"]
        assert sorted(n for listed in found.values() for n in listed) == list(range(4000))
        assert all(listed == sorted(listed) for listed in found.values())
        assert [len(found["validation"]), len(found["test"])] == pytest.approx([200, 400], rel=0.2)
        assert len(fragments_of(out, "validation")) == 1
        assert_tidy(out)

    def test_a_sample_has_one_split_however_it_comes(self, source, tmp_path):
        write(source, {"all/0.tar": tar(samples(range(60)))})
        dsio.convert(source / "all", tmp_path / "once", holdout={"test": 0.3}, columns="cls")
        dsio.convert(numbered_tars(source / "parts", 2, rows=20), tmp_path / "twice", holdout="test=30%")
        dsio.convert(
            numbered_tars(source / "parts", 1, 20, first=2), tmp_path / "twice", holdout="test=30%", mode="append"
        )
        dsio.convert(source / "all", tmp_path / "raw")
        dsio.convert(tmp_path / "raw", tmp_path / "later", holdout="test=30%", map=lambda row: {"cls": row["cls"]})
        assert (
            column(tmp_path / "once", "cls") == column(tmp_path / "twice", "cls") == column(tmp_path / "later", "cls")
        )

    def test_rows_without_a_key_go_by_their_values(self, tmp_path):
        rows = [{"n": n} for n in range(100)]
        forward, backward = (saved(it, tmp_path / str(it[0]), holdout="test=30%") for it in (rows, rows[::-1]))
        assert list(forward["test"]["n"]) == list(backward["test"]["n"])[::-1] != []

    @pytest.mark.parametrize("options", [{"holdout_by": "about.speaker"}, {"keep_together": "speaker"}])
    def test_a_group_stays_on_one_side(self, out, options):
        rows = [{"speaker": n // 5, "about": {"speaker": n // 5}, "n": n} for n in range(300)]
        data = saved(rows, out, holdout="test=25%", **options)
        assert set(Counter(data["test"]["speaker"]).values()) == {5}

    def test_a_group_follows_its_first_row(self, out):
        rows = [{"episode": n // 5, "n": n} for n in range(300)]
        data = saved(rows, out, holdout="test=25%", holdout_by="n", keep_together="episode")
        assert set(Counter(data["test"]["episode"]).values()) == {5}

    def test_a_later_holdout_gets_its_share(self, out, tmp_path):
        saved(pa.table({"__key__": list(map(str, range(3000)))}), tmp_path / "first", holdout="validation=20%")
        result = run("convert", tmp_path / "first", out, "--holdout", "test=20%", "--holdout", "extra=10%")
        rows = dsio.load_from_disk(out).num_rows
        assert [rows["validation"], rows["test"], rows["extra"]] == pytest.approx([600, 480, 240], 0.15), result.stderr

    def test_the_split_folder_is_no_part_of_a_path(self, source, tmp_path):
        write(source, {f"train/{n}.png": png(n) for n in range(30)})
        for name, place in (("above", source), ("inside", source / "train")):
            dsio.convert(place, tmp_path / name, holdout="test=30%")
        assert rows_of(tmp_path / "above", "test") == rows_of(tmp_path / "inside", "test") != []

    def test_other_splits_are_left_alone(self, convert):
        files = {f"{split}/{n}.png": png(n) for split in ("train", "test") for n in range(20)}
        rows = convert(files, holdout="validation=50%").data.num_rows
        assert (rows["test"], rows["train"] + rows["validation"], rows["validation"] > 0) == (20, 20, True)

    def test_a_split_that_gets_no_rows_is_warned_of(self, convert):
        assert convert({"a.png": png(1)}, holdout="test=0.001%").warned("split 'test' has no rows")


def test_hashes_are_those_that_stored_datasets_rely_on(out):
    """A later release must hold out the same samples, and find the duplicates of rows that this one hashed."""
    assert hashing.hashes_of(["a", 1, {"b": [1.5]}, b"c"])[:, 0].tolist() == [
        12209170011921672244,
        1884369304242112528,
        7965958918160013712,
        108046942926162096,
    ]
    data = saved([{"n": n} for n in range(12)], out, holdout="test=50%", shuffle=0)
    assert {split: list(rows["n"]) for split, rows in data.items()} == {
        "train": [11, 7, 5, 2, 0, 6, 8, 3, 9],
        "test": [4, 1, 10],
    }


def test_a_stopped_appends_hashes_do_not_outlive_an_update(source, out, monkeypatch):
    def stop(*arguments):
        raise KeyboardInterrupt

    def append():
        dsio.convert(source, out, mode="append", dedupe="tag", engine="local")

    dsio.save_to_disk({"train": [{"n": 0}]}, out)
    dsio.update(out, table={"n": [0], "tag": ["old"]}, on="n")
    write(source, {"train.jsonl": jsonl([{"n": 1, "tag": "old"}, {"n": 2, "tag": "new"}])})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FindDuplicates, "tasks", stop)
        append()
    dsio.update(out, table={"n": [0], "tag": ["new"]}, on="n")
    append()
    assert column(out, "n") == {"train": [0, 1]}


ALL = {"dedupe": "cls", "holdout": "test=30%", "shuffle": 0, "shard_size": UNIT}


def test_a_rerun_keeps_all_or_makes_all_again(source, out, tmp_path):
    write(numbered_tars(source, 4), {"again.tar": tar([*samples([0, 1]), ("bad.json", "{")])})
    first, before = dsio.convert(source, out, max_rejected=1, **ALL), snapshot(out)
    again = dsio.convert(source, out, max_rejected=1, **ALL)
    assert (again.samples, again.units, snapshot(out)) == (
        first.samples,
        {"total": 5, "converted": 0, "reused": 5},
        before,
    )
    expected = column(out, "cls")
    for pattern in ("train/*.arrow", ".dsio/dedupe/*.jsonl", ".dsio/dedupe/*.sorted"):
        next(out.glob(pattern)).unlink()
        assert not dsio.verify(out).ok
        dsio.convert(source, out, max_rejected=1, **ALL)
        assert column(out, "cls") == expected
        assert_tidy(out)
    (source / "003.tar").unlink()
    assert any("5 rows" in it for it in dsio.convert(source, out, max_rejected=1, max_removed=5, **ALL).warnings)
    assert column(out, "cls") == {split: [n for n in listed if n < 15] for split, listed in expected.items()}
    assert column(out, "cls", version=dsio.versions(out)[-2].number) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dedupe": "pgn"}, "--dedupe names 'pgn', which no row has.*'png'"),
        ({"dedupe": "png", "columns": "cls"}, "as they are stored"),
        ({"holdout": "test=1%", "holdout_by": "clss"}, "--holdout-by names 'clss'"),
        ({"holdout_by": "cls"}, "needs --holdout"),
        ({"holdout": "test=1000"}, "no counts"),
        ({"holdout": "train=90%"}, "keeps the rest"),
        ({"holdout": "10%"}, "such as validation=1%"),
        ({"holdout": "test=1%", "split": "all"}, "the source has only all"),
        ({"shuffle": True}, "takes a seed"),
    ],
)
def test_mistakes_are_named(source, out, options, message):
    with pytest.raises(dsio.DsioError, match=message):
        dsio.convert(numbered_tars(source, 1), out, **options)
    assert not (out / ".dsio/commits").exists()


def test_a_stream_cannot_be_shuffled(source):
    with pytest.raises(dsio.DsioError, match="streaming"):
        dsio.load_dataset(numbered_tars(source, 1), streaming=True, shuffle=0)
