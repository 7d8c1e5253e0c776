"""Tables and stored datasets as sources, and tables that describe media."""

import bz2
import datetime
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.feather
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import dsio
from dsio.sources.tabular import json_readers, json_stream, text
from tests.support.build import jsonl, png, rows_of, run, tar, wav, write
from tests.support.proxy import proxied
from tests.support.published import hub, parquet

ROWS = [{"n": n, "text": f'line {n}\n"é", more', "score": n / 2 + 0.25} for n in range(300)]


def arrow(new):
    table = pa.Table.from_pylist(ROWS)
    with new(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, 20)
    return file.getvalue()


def csv(separator):
    lines = [
        ("n", "text", "score"),
        *((it["n"], '"' + it["text"].replace('"', '""') + '"', it["score"]) for it in ROWS),
    ]
    return "".join(separator.join(map(str, line)) + "\n" for line in lines).encode()


FILES = {
    "a.parquet": parquet(ROWS, row_group_size=20),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "file.feather": arrow(pa.ipc.new_file),
    "a.jsonl": jsonl(ROWS),
    "lines.json": jsonl(ROWS),
    "array.json": json.dumps(ROWS, indent=1, ensure_ascii=False),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "a.csv": csv(","),
    "a.tsv": csv("\t"),
    "pipes.csv": csv("|"),
    "a.csv.gz": gzip.compress(csv(",")),
    "a.jsonl.xz": lzma.compress(jsonl(ROWS).encode()),
    "a.json.bz2": bz2.compress(json.dumps(ROWS).encode()),
}


@pytest.fixture
def small_blocks(monkeypatch):
    for module, name in (
        (text, "_BLOCK_CHARACTERS"),
        (json_stream, "_BLOCK_CHARACTERS"),
        (json_readers, "_CHUNK_CHARACTERS"),
    ):
        monkeypatch.setattr(module, name, 500)
    monkeypatch.setattr(text, "_CHARACTERS_PER_COLUMN", 1)


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_its_rows_and_a_large_file_is_split(convert, small_blocks, name):
    result = convert({name: FILES[name]}, shard_size=5000)
    assert (result.rows, result.report.units["total"] > 1) == (ROWS, name.count(".") == 1)
    assert convert({name: FILES[name]}, filters="n >= 290", columns="score").rows == [
        {"score": it["score"]} for it in ROWS[290:]
    ]


@pytest.mark.parametrize("name", ["a.parquet", "stream.arrow", "file.feather", "array.json", "a.csv.gz", "a.jsonl.xz"])
def test_a_cut_file_is_an_error(convert, name):
    with pytest.raises(dsio.DsioError, match=rf"{name}.*cut"):
        convert({name: FILES[name][:-40]}, max_rejected=999)


@given(
    st.lists(st.recursive(st.none() | st.integers() | st.floats(allow_nan=False) | st.text(), st.lists)),
    st.integers(1, 9),
)
@example([1e16] * 9, 2)
@example([1.5e-16] * 9, 3)
@example([1e16], 4)
def test_a_json_array_in_pieces_is_what_json_loads_gives(values, block):
    content = io.TextIOWrapper(
        io.BytesIO(json.dumps(values, indent=block % 2 or None, ensure_ascii=False).encode()), "utf-8"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "_BLOCK_CHARACTERS", block)
        stream = json_stream.JsonStream(content, "")
        places = [(value, stream.tell()) for value, _ in stream.items()]
        assert [value for value, _ in places] == values
        for number, (_, place) in enumerate(places):
            stream.seek(place)
            assert [value for value, _ in stream.items(is_begun=True)] == values[number + 1 :]


def test_filters_and_columns_are_pushed_down(s3, source, out):
    rows = [{"n": n, "data": png(n, 200)} for n in range(100)]
    url = s3.upload(write(source, {"a.parquet": parquet(rows, row_group_size=10)}), s3.bucket())
    for options, written in (({"filters": "n >= 95"}, 5), ({"columns": "n"}, 100)):
        with proxied(s3) as proxy:
            report = dsio.convert(url, out, source_options=proxy.options, mode="overwrite", **options)
        assert (report.samples["read"], report.samples["written"], proxy.downloaded < 3e6) == (100, written, True)


def test_a_time_that_nanoseconds_cannot_hold_is_kept(convert):
    times = [{"at": datetime.datetime(9999, 12, 31)}, {"at": datetime.datetime(2020, 1, 1)}]
    assert (
        convert({"a.parquet": parquet(times, use_deprecated_int96_timestamps=True, store_schema=False)}).rows == times
    )


CARD = """---
configs:
- {config_name: en, data_files: [{split: fit, path: en/a-*}, {split: probe, path: [en/b-*]}]}
- {config_name: de, data_dir: de}
dataset_info:
- config_name: en
  features:
  - {name: picture, dtype: image}
  - {name: kind, dtype: {class_label: {names: {'0': no, '1': yes}}}}
  - {name: boxes, sequence: [{name: kind, dtype: {class_label: {names: [box]}}}]}
---
"""


def test_a_hub_repository_is_read_by_its_card(convert):
    row = {"picture": {"bytes": png(0), "path": "a.png"}, "kind": 1, "boxes": {"kind": [0]}}
    files = {"README.md": CARD, "logo.png": png(1), "de/x.jsonl": '{"a": 1}'} | {
        f"en/{it}-0.parquet": parquet([row]) for it in "ab"
    }
    with pytest.raises(dsio.DsioError, match="--config: en, de"):
        convert(files)
    result = convert(files, config="en")
    assert result.data.num_rows == {"fit": 1, "probe": 1}
    labels = {"kind": dsio.ClassLabel(["no", "yes"]), "boxes": {"kind": dsio.List(dsio.ClassLabel(["box"]))}}
    assert result.features == {"picture": dsio.Image(), **labels}
    assert convert(files, config="de").rows == [{"a": 1}]


@pytest.mark.parametrize(
    ("path", "is_found"),
    [("a.png", True), ("../a.png", False), ("/etc/passwd", False), ("http://127.0.0.1:9/a.png", False)],
)
def test_a_tables_media_paths_stay_inside_its_source(convert, path, is_found):
    table = pa.table(
        {"x": pa.array([{"bytes": None, "path": path}], pa.struct({"bytes": pa.binary(), "path": pa.string()}))}
    )
    result = convert(
        {"a.parquet": parquet(table, {"x": {"_type": "Image"}}), "a.png": png(0)}, kind="table", max_rejected=1
    )
    assert result.rows == [{"x": png(0)}] * is_found


def test_a_stored_dataset_is_a_source_that_a_rerun_follows(source, tmp_path, hf):
    raw, clean = tmp_path / "raw", tmp_path / "clean"
    dsio.convert(write(source, {"cat/a.png": png(0), "dog/b.png": png(1)}), raw)
    assert run("convert", raw, clean, "--filter", "label == dog", "--media", "embed").returncode == 0
    dsio.convert(write(source, {"dog/c.png": png(2)}), raw)
    dsio.convert(raw, clean, filters=["label == dog"], media="embed")
    assert rows_of(clean) == [{"image": png(1), "label": 1}, {"image": png(2), "label": 1}]
    hf.Dataset.from_list([{"label": 0}]).save_to_disk(tmp_path / "hf")
    hf.Dataset.from_list([{"label": 1}]).save_to_disk(tmp_path / "hf2")
    dsio.convert([tmp_path / "hf", tmp_path / "hf2"], tmp_path / "both")
    assert rows_of(tmp_path / "both") == [{"label": 0}, {"label": 1}]


def test_a_glob_of_a_datasets_shards_is_a_table(source, out, tmp_path):
    dsio.convert(write(source, hub().files), out, format="parquet")
    dsio.convert(f"{out}/train/*.parquet", tmp_path / "again")
    assert rows_of(tmp_path / "again") == rows_of(out)


def test_tables_by_split_with_several_file_columns(source, out, tmp_path):
    write(source, {"p/a.png": png(0), "s/a.wav": wav(0), "first.txt": "p/a|s/a.wav|1\n"})
    write(tmp_path, {"second.txt": "p/a.png||2\n"})
    flags = ["--metadata", "train=first.txt", "--metadata", "test=second.txt", "--header", "photo,voice,n"]
    result = run("convert", source, out, *flags, "--file-column", "photo", "--file-column", "voice", cwd=tmp_path)
    assert (result.returncode, "warning" in result.stderr) == (0, False), result.stderr
    assert (rows_of(out), rows_of(out, "test")) == (
        [{"photo": png(0), "voice": wav(0), "n": 1}],
        [{"photo": png(0), "n": 2}],
    )


def test_a_media_root_allows_paths_on_a_store(s3, source, out, tmp_path):
    root = s3.upload(write(tmp_path / "media", {"a/1.png": png(1)}), f"{s3.bucket()}/m")
    write(source, {"t.csv": f"file_name\n{root}/a/1.png\na/1.png\nD:\\old\\a\\1.png\n{root}x/1.png\n"})
    roots = [root, f"D:\\old={root}"]
    report = dsio.convert(source / "t.csv", out, media_root=roots, source_options=s3.options, max_rejected=1)
    assert (rows_of(out), report.samples["rejected"]) == ([{"image": png(1)}] * 3, 1)


def test_a_table_beside_its_media_may_have_the_output_beside_it(source):
    write(source, {"a.png": png(0), "list.csv": "File Name,n\na.png,1\n"})
    for _ in range(2):
        assert dsio.convert(source / "list.csv", source / "out").warnings == []
    assert (rows_of(source / "out"), len(dsio.versions(source / "out"))) == ([{"image": png(0), "n": 1}], 1)


def test_a_file_name_that_names_no_file_stays_text_in_a_table(source, out):
    dsio.convert(write(source, {"t.csv": "file_name,n\na.png,1\n"}) / "t.csv", out)
    assert rows_of(out) == [{"file_name": "a.png", "n": 1}]


def test_a_large_compressed_manifest_is_cut_into_units(convert, small_blocks, monkeypatch):
    monkeypatch.setattr("dsio.sources.folder.manifest_planning._MIN_BYTES_TO_UNPACK", 0)
    lines = jsonl({"file_name": "a.png", "n": n} for n in range(200))
    result = convert({"a.png": png(0), "metadata.jsonl.gz": gzip.compress(lines.encode())}, shard_size=9000)
    assert (result.column("n"), result.report.units["total"] > 1) == (list(range(200)), True)


def test_stray_quotes_never_join_the_rows_of_a_tsv(convert):
    files = {"t.tsv": 'id\ttext\n1\t"never closed\n2\tthe middle\n3\tthe end"\n'}
    with pytest.raises(dsio.DsioError, match=r"t\.tsv, line 2.*--quotes none"):
        convert(files)
    assert convert(files, quotes="none").column("text") == ['"never closed', "the middle", 'the end"']
    assert len(convert(files, quotes="csv").rows) == 1


def test_a_member_name_in_two_tars_needs_its_tar(convert):
    files = {f"{n}.tar": tar({"a.png": png(n)}) for n in (0, 1)} | {"t.csv": "file_name\n1.tar/a.png\na.png\n"}
    result = convert(files, metadata="t.csv", max_rejected=1)
    assert (result.rows, result.report.samples["rejected"]) == ([{"image": png(1)}], 1)
