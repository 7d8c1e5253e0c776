import io
import unicodedata
import zipfile

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import dsio
from tests.support.build import jsonl, png, rows_of, video, wav, write

A, B, C = png(0), png(1), png(2)


def zipped(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


def parquet(columns, **options):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, **options)
    return file.getvalue()


def test_splits_and_labels_come_from_folders(convert):
    files = {"Train/dog/test_1.png": A, "Train/cat/b.png": B, "dev/emu/c.png": C, ".cache/x.png": A}
    result = convert(files)
    assert result.features["label"].names == ["cat", "dog", "emu"]
    assert result.rows == [{"image": B, "label": 0}, {"image": A, "label": 1}]
    assert rows_of(result.data, "validation") == [{"image": C, "label": 2}]
    assert convert(files, split="all", drop_labels=True).data.column_names == {"all": ["image"]}


def test_names_that_collide_are_settled_aloud(convert):
    assert convert({"bus/a.png": A, "train/b.png": B}).features["label"].names == ["bus", "train"]
    assert convert({"test/a.png": A, "eval/b.png": B}).data.num_rows == {"test": 1, "eval": 1}
    assert convert({"test/a.png": A, "eval/b.png": B}, kind="folder").warned("eval and test are all put in 'test'")
    assert convert({"set/train/a.png": A, "set/test/b.png": B}, kind="folder").warned("not taken as splits")


def test_several_sources_are_named_from_their_common_folder(source, out):
    write(source, {"train/cat/a.png": A, "test/dog/b.png": B, "unused/c.png": C})
    dsio.convert([source / "train", source / "test"], out)
    assert (rows_of(out), rows_of(out, "test")) == ([{"image": A, "label": 0}], [{"image": B, "label": 1}])


def test_sidecars_as_editors_save_them(convert):
    captions = {
        f"{n}.txt": "café crème".encode(encoding)
        for n, encoding in enumerate(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    }
    result = convert({f"{n}.png": A for n in range(5)} | captions | {"4.json": {"n": 1}, "lonely.txt": ""})
    assert result.rows == [{"image": A, "txt": "café crème"}] * 4 + [{"image": A, "json": {"n": 1}}]
    assert result.report.ignored == 1


def test_mixed_media_loses_nothing(convert):
    assert convert({"a.png": A, "b.wav": wav(0)}).rows == [{"image": A}, {"audio": wav(0)}]


def test_links_are_followed_without_looping(source, out, tmp_path):
    write(tmp_path, {"elsewhere/a.png": A, "source/dog/b.png": B})
    (source / "cat").symlink_to(tmp_path / "elsewhere")
    (source / "dog/loop").symlink_to(source)
    (source / "dog/broken.png").symlink_to("nowhere")
    assert dsio.convert(source, out, max_rejected=1).samples["rejected"] == 1
    assert rows_of(out) == [{"image": A, "label": 0}, {"image": B, "label": 1}]


def test_zips_are_read_where_they_lie(convert, tmp_path):
    inside = {
        "metadata.csv": "file_name,n\nimg/a.png,1\n",
        "img/a.png": A,
        "../escape.png": B,
        "__MACOSX/img/._a.png": b"",
    }
    assert rows_of(convert({"test/all.zip": zipped(inside)}).data, "test") == [{"image": A, "n": 1}]
    assert not list(tmp_path.rglob("escape.png"))
    damaged = zipped({"a.png": A, "b.png": B}).replace(A[40:50], bytes(10))
    assert convert({"x.zip": damaged}, max_rejected=1).rows == [{"image": B}]
    with pytest.raises(dsio.DsioError, match=r"x\.zip is not a zip"):
        convert({"x.zip": damaged[:-30]})
    with pytest.raises(dsio.DsioError, match="two different files"):
        convert({"x.zip": zipped({"a.png": A}), "y.zip": zipped({"a.png": B})})


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_every_kind_of_file_column(convert, format):
    rows = [
        {
            "file_name": "v.mp4",
            "file_names": ["a.png", None],
            "x_file_name": "s.wav",
            "parts": [{"mask_file_name": "b.png"}],
        },
        {"file_name": "v.mp4", "file_names": [], "x_file_name": "", "parts": []},
    ]
    metadata = jsonl(rows) if format == "jsonl" else parquet(pa.Table.from_pylist(rows))
    result = convert({"v.mp4": video(0), "a.png": A, "b.png": B, "s.wav": wav(0), f"metadata.{format}": metadata})
    assert result.features == {
        "video": dsio.Video(),
        "images": dsio.List(dsio.Image()),
        "x": dsio.Audio(),
        "parts": dsio.List({"mask": dsio.Image()}),
    }
    assert result.rows == [
        {"video": video(0), "images": [A, None], "x": wav(0), "parts": [{"mask": B}]},
        {"video": video(0), "images": [], "parts": []},
    ]


def test_paths_as_windows_and_macos_type_them(convert):
    names = ["img\\A.png", "./IMG/a.PNG", "img/é.png", " img//A.png "]
    files = {
        "img/A.png": A,
        unicodedata.normalize("NFD", "img/é.png"): B,
        "metadata.jsonl": jsonl({"file_name": name} for name in names),
    }
    assert convert(files, shard_size=200).rows == [{"image": image} for image in (A, A, B, A)]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gone.png", "does not exist"),
        ("../a.png", "outside"),
        ("/etc/hosts", "outside"),
        ("C:\\a.png", "outside"),
        ("AB.png", "could be"),
    ],
)
def test_a_path_that_names_no_one_file_is_a_bad_sample(convert, name, words):
    with pytest.raises(dsio.BadSampleError, match=rf"metadata\.csv, line 3: .*{words}"):
        convert({"ab.png": A, "Ab.png": B, "../a.png": C, "metadata.csv": f"file_name\nab.png\n{name}\n"})


def test_metadata_at_any_level_merges_and_splits(convert):
    result = convert(
        {
            "train/a.png": A,
            "test/b.png": B,
            "test/c.png": C,
            "metadata.csv": "file_name,n\ntest/b.png,1\ntrain/a.png,2\n",
        }
    )
    assert (result.rows, rows_of(result.data, "test"), result.report.ignored) == (
        [{"image": A, "n": 2}],
        [{"image": B, "n": 1}],
        1,
    )
    result = convert(
        {
            "x/a.png": A,
            "y/a.png": B,
            "x/metadata.csv": "file_name,n\na.png,1.50\n",
            "y/Metadata.TSV": "File_Name\tn\na.png\tA7\n",
        }
    )
    assert result.column("n") == ["1.50", "A7"]


@pytest.mark.parametrize("format", ["csv", "jsonl", "parquet"])
def test_one_large_metadata_file_is_spread_over_units(convert, format):
    rows = [{"file_name": f"{n % 2}.png", "n": n, "text": f"two\nlines, é {n:030}"} for n in range(30_000)]
    metadata = {
        "csv": lambda: (
            "file_name,n,text\r\n" + "".join(f'{r["file_name"]},{r["n"]},"{r["text"]}"\r\n' for r in rows)
        ).encode("utf-16"),
        "jsonl": lambda: jsonl(rows),
        "parquet": lambda: parquet(pa.Table.from_pylist(rows), row_group_size=12_000),
    }[format]()
    result = convert({"0.png": A, "1.png": B, f"metadata.{format}": metadata}, shard_size="1MB")
    assert result.report.units["total"] > 3
    assert (result.column("n"), result.column("text")) == (list(range(30_000)), [row["text"] for row in rows])


@pytest.mark.parametrize("filters", ["next.reward > 0.5", [("next.reward", ">", 0.5)], pc.field("next.reward") > 0.5])
def test_filters_run_before_media_and_skip_row_groups(convert, filters):
    data = bytearray(
        parquet({"file_name": ["gone.png"] * 3 + ["a.png"], "next.reward": [0.1, 0.2, 0.3, 0.9]}, row_group_size=2)
    )
    data[4:40] = bytes(36)  # the first row group can no longer be read
    result = convert({"a.png": A, "metadata.parquet": bytes(data)}, filters=filters)
    assert (result.rows, result.report.samples["filtered"]) == ([{"image": A, "next.reward": 0.9}], 3)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"metadata.csv": "path,n\na.png,1\n"}, "--file-column"),
        ({"metadata.jsonl": '{"path": "a.png"}'}, "--file-column"),
        ({"metadata.jsonl": '{"file_name": "a.png"}\n\n{"file_name": '}, "line 3.*JSON"),
        ({"metadata.csv": "file_name\n", "metadata.jsonl": ""}, "keep one"),
        ({"metadata.parquet": "PAR1"}, "not a Parquet file"),
        ({"metadata.jsonl": '{"file_name": "' + "x" * 2**25}, "limit"),
        ({"metadata.csv": "file_name," + ",".join(map(str, range(2001)))}, "2,000 columns"),
    ],
)
def test_bad_metadata_is_refused_by_name(convert, files, words):
    with pytest.raises(dsio.DsioError, match=words):
        convert({"a.png": A} | files)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_shortest_captions_keep_their_text(convert, caplog, encoding):
    captions = ["", "é", "café", "CITTÀ\nsí", "€", "BMW à", "é\ré", "<?xml encoding='koi8-r'?>é"]
    files = {f"{n}.txt": caption.encode(encoding) for n, caption in enumerate(captions)}
    result = convert(files | {f"{n}.png": A for n in range(len(captions))})
    assert (result.column("txt"), result.warned("read as cp1252")) == (captions, encoding == "cp1252")
    assert {record.name for record in caplog.records} <= {"dsio"}


def test_another_encoding_is_never_guessed(convert):
    files = {"a.png": A, "a.txt": "こんにちは、世界。".encode("shift_jis")}
    with pytest.raises(dsio.BadSampleError, match="--encoding"):
        convert(files)
    assert convert(files, encoding="shift_jis").column("txt") == ["こんにちは、世界。"]


def test_filters_on_nan_and_on_large_integers(convert):
    files = {
        "a.png": A,
        "metadata.parquet": parquet({"file_name": ["a.png"] * 2, "x": [1.0, float("nan")], "at": [0, 1_700_000_000]}),
    }
    assert (
        convert(files, filters="x != 1.0").column("at")
        == convert(files, filters="at > 0.5").column("at")
        == [1_700_000_000]
    )


def test_declared_types_read_class_names_and_never_reach_outside(convert):
    assert convert({"5/a.png": A, "7/b.png": B}, features={"label": "int8"}, rename={"label": "digit"}).column(
        "digit"
    ) == [5, 7]
    with pytest.raises(dsio.BadSampleError, match="not looked up"):
        convert({"a.png": A, "metadata.csv": "file_name,mask\na.png,/etc/hosts\n"}, features={"mask": "image"})


def test_zip_members_that_are_passed_over_are_counted(convert):
    result = convert({"a.png": A, "all.zip": zipped({"a.png": A, "../b.png": B})})
    assert (result.rows, result.report.ignored, result.warned("2 zip members")) == ([{"image": A}], 2, True)
