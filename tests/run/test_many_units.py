"""The driver keeps little for each unit, and lists that are too long for its memory are stored like short ones."""

import json
import tracemalloc

import msgspec
import pytest
import yaml

import dsio
from dsio.ops.convert.unit_results import UnitResult
from dsio.runtime.result_store import ResultStore
from dsio.schema import schema
from dsio.schema.types import STRING
from dsio.storage import Folder
from dsio.storage.backends.fsspec_backend import FsspecBackend
from dsio.storage.hash_set import HashSet
from dsio.table import hf_files, versions
from dsio.table.files import keep_records, write_checked, write_record
from dsio.table.ingest_files import read_ingests
from dsio.table.integrity import FileChecker
from dsio.table.long_shard_lists import read_folded
from dsio.table.records import Counts, Fragment, IngestRecord, StoredFile
from tests.support.build import UNIT, assert_tidy, classes, numbered_tars, shards_of, snapshot, tar, write


def wide_result(number, features):
    """The result of a unit with three shards of many batches and statistics, a bad sample and a warning."""
    ranges = {f"field_{n}": (number, 1000 + n) for n in range(16)}
    shards = [StoredFile(f"data-{number}-{part}.arrow", 10**8, "0" * 32) for part in range(3)]
    fragments = [Fragment(shard, 9000, [300] * 30, [*range(0, 31000, 1000)], ranges=ranges) for shard in shards]
    rejected, warnings = StoredFile(f"{number}.json", 100, "0" * 32), {"keys": f"{number}.tar has odd keys"}
    return UnitResult(fragments, [features] * 3, Counts(27001, 27000, 0, 1), features, rejected, warnings, {}, [b"\0"])


def test_a_saved_result_takes_no_memory_and_comes_back_whole(monkeypatch):
    def result(number):
        return wide_result(number, schema.dumps({f"column_{n}": STRING for n in range(20 + number % 2)}))

    monkeypatch.setattr("dsio.storage.spill_file._BYTES_IN_MEMORY", 10_000)
    store, results = ResultStore(UnitResult), [result(number) for number in range(300)]
    first = [store.save(result) for result in results[:100]]
    tracemalloc.start()
    try:
        saved = first + [store.save(result) for result in results[100:]]
        traces = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/dsio/*")]).traces
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in traces) < 200 * 200
    assert [handle.load() for handle in saved] == results
    assert saved[-1].summary() == msgspec.structs.replace(results[-1], fragments=[])


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_long_lists_of_shards_give_hugging_face_the_same_files(source, out, format, monkeypatch):
    def assert_right():
        with monkeypatch.context() as patch:
            patch.setattr("dsio.table.long_shard_lists._MAX_UNFOLDED", 1000)
            assert not hf_files.stale(versions.newest(Folder.at(out)))
        assert_tidy(out)

    monkeypatch.setattr("dsio.table.long_shard_lists._MAX_UNFOLDED", 2)
    monkeypatch.setattr("dsio.table.long_shard_lists._NAMES_PER_PIECE", 2)
    numbered_tars(source / "train", 4)
    numbered_tars(source / "test", 3, first=4)
    dsio.convert(source, out, shard_size=UNIT, format=format)
    assert_right()
    card = out / "README.md"
    card.write_text((card.read_text() if format == "parquet" else "") + "My own words.\n")
    before = snapshot(out)
    dsio.convert(source, out, shard_size=UNIT, format=format)
    assert snapshot(out) == before

    numbered_tars(source / "train", 1, first=7)
    dsio.convert(source, out, mode="append")
    assert_right()
    names = [shard.name.removeprefix("train/") for shard in shards_of(out)]
    state = out / "train/state.json"
    assert [file["filename"] for file in json.loads(state.read_text())["_data_files"]] == names
    assert (len(names), card.read_text().endswith("My own words.\n")) == (5, True)
    if format == "parquet":
        listed = next(yaml.safe_load_all(card.read_text()))["configs"][0]["data_files"][0]
        assert listed == {"split": "train", "path": [f"train/{name}" for name in names]}
    state.write_text(state.read_text().replace(names[2], names[1]))
    assert [problem.file for problem in dsio.verify(out).problems] == ["train/state.json"]


def test_a_card_that_another_writer_replaces_is_never_read_in_part(monkeypatch):
    def size_before_the_change(backend, client, url):
        found = details(backend, client, url)
        folder.write("README.md", new)
        return found

    folder, details = Folder.at("memory://replaced-card"), FsspecBackend._details
    old, new = b"- a\nMy own words.\n", b"- a\n- b\nMy own words.\n"
    folder.write("README.md", old)
    monkeypatch.setattr(FsspecBackend, "_details", size_before_the_change)
    assert read_folded(folder, "README.md", []) in (old, new)


@pytest.mark.usefixtures("short_lists")
def test_an_edit_fetches_a_large_ingest_record_once():
    folder = Folder.at("memory://kept-records")
    ingests = [IngestRecord("job", ["source"], [], [], ["{}"], Counts())]
    file = write_record(folder, "ingests.json", ingests)
    keep_records(folder, [file])
    folder.delete_all([file.name])
    assert read_ingests(folder, file) == ingests


@pytest.mark.parametrize("split", ["other", "train"])
def test_a_rerun_moves_the_rows_that_another_release_put_in_another_split(source, out, monkeypatch, split):
    numbered_tars(source / "train", 2)
    numbered_tars(source / "test", 1, first=2)
    with monkeypatch.context() as patch:
        patch.setattr("dsio.sources.tar.planning.split_of_path", lambda name: name[:5].replace("test/", split))
        dsio.convert(source, out, shard_size=UNIT)
    assert set(dsio.load_from_disk(out)) == {"train", split}
    (warning,) = dsio.convert(source, out, shard_size=UNIT).warnings
    assert warning.endswith("finds other splits in the source, so the dataset has train, test")
    found = {name: split["cls"] for name, split in dsio.load_from_disk(out).items()}
    assert found == {"train": [*range(10)], "test": [*range(10, 15)]}


@pytest.mark.usefixtures("short_lists")
def test_ingest_records_are_plain_json_and_are_read_with_or_without_line_breaks(source, out):
    dsio.convert(numbered_tars(source / "first", 3), out, shard_size=UNIT)
    dsio.convert(numbered_tars(source / "second", 3, first=3), out, mode="append")
    folder = Folder.at(out)
    (ref,) = versions.newest(folder).version.inputs
    ingests = msgspec.json.decode(folder.read(ref.file.name), type=list[IngestRecord])
    assert [len(ingest.units) for ingest in ingests] == [3, 3]
    assert read_ingests(folder, ref.file) == ingests
    assert read_ingests(folder, write_record(folder, "one line.json", ingests)) == ingests
    folder.write(ref.file.name, folder.read(ref.file.name).replace(b'"train"', b'"other"'))
    with pytest.raises(dsio.DsioError, match="its checksum differs"):
        read_ingests(folder, ref.file)


@pytest.mark.usefixtures("short_lists")
def test_units_whose_schemas_all_differ_are_reconciled_and_reused(source, out):
    files = {f"{n}.tar": tar([(f"{n}.cls", str(n)), (f"{n}.json", json.dumps({f"own_{n}": n}))]) for n in range(5)}
    dsio.convert(write(source, files), out, shard_size=11_000)
    before = snapshot(out)
    assert (dsio.convert(source, out, shard_size=11_000).units["reused"], snapshot(out)) == (5, before)
    (source / "2.tar").unlink()
    dsio.convert(source, out, shard_size=11_000, max_removed=1)
    expected = [{f"own_{other}": n if other == n else None for other in (0, 1, 3, 4)} for n in (0, 1, 3, 4)]
    assert (classes(out), [row["json"] for row in dsio.load_from_disk(out)["train"]]) == ([0, 1, 3, 4], expected)


def test_a_listing_of_a_store_finds_what_single_requests_find(s3, monkeypatch):
    folder = Folder.at(s3.bucket(), s3.options)
    whole = [write_checked(folder, name, b"abc") for name in ("a.arrow", "train/a.arrow", "train/b.arrow")]
    bad = [StoredFile("train/c.arrow", 3, ""), StoredFile("train/b.arrow", 4, ""), StoredFile("test/a.arrow", 3, "")]
    for threshold in (100, 2):
        monkeypatch.setattr("dsio.table.integrity.MIN_FILES_FOR_LISTING", threshold)
        assert list(FileChecker(folder).wrong_sizes(whole + bad)) == [file.name for file in bad]


def test_a_hash_set_contains_exactly_its_items():
    """One hash in 256 ends in a zero byte, which numpy strips from a string."""
    names = [f"näme {n}\udcff" for n in range(4000)]
    even = HashSet(names[::2])
    assert [name for name in names if name in even] == names[::2]
    assert "" not in HashSet()
