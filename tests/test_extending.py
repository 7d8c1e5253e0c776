"""The source and the step that docs/extending.md shows, as files outside the package."""

import gzip
import importlib
import json
import pkgutil
import re
import shutil
import sys
import tomllib

import pytest

import dsio
import dsio.steps
from dsio import plugins
from dsio.sources import registry
from tests.support import published
from tests.support.build import ROOT, png, rows_of, run, write

PAGE = (ROOT / "docs/extending.md").read_text()


def cues(*texts):
    return "\r\n\r\n".join(f"{n}\r\n00:00:0{n},000 --> 00:00:0{n},900\r\n{text}" for n, text in enumerate(texts))


def install(folder, files, entry_points):
    listed = "".join(f"{name} = {target}\n" for name, target in entry_points.items())
    about = {"METADATA": "Name: mine\nVersion: 1\n", "entry_points.txt": f"[dsio.sources]\n{listed}"}
    return write(folder, files | {f"mine-1.dist-info/{name}": text for name, text in about.items()})


@pytest.fixture
def site(tmp_path, monkeypatch):
    files = dict(re.findall(r"^```python\n# (\S+)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))
    project = tomllib.loads(re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1])["project"]
    monkeypatch.syspath_prepend(install(tmp_path / "site", files, project["entry-points"]["dsio.sources"]))
    yield tmp_path / "site"
    for name in files:
        sys.modules.pop(name.removesuffix(".py"), None)


def test_both_run_on_ray(site, source, out):
    write(source, {"a.srt": cues("Hello there", "Oh"), "b.srt": cues("Caf\ufffd au lait", "") + "\n", "c.txt": ""})
    write(source, {"d.srt": cues("One two three")})
    flags = ["--kind", "srt", "--step", "words:CountWords", "--engine", "ray", "--max-rejected", 2, "--shard-size", 200]
    result = run("convert", source, out, *flags, "--json", env={"PYTHONPATH": str(site)})
    report = json.loads(result.stdout or result.stderr)
    assert (report["engine"], report["units"]["total"], report["ignored"]) == ("ray", 3, 1)
    assert report["samples"] == {"read": 5, "written": 2, "filtered": 1, "rejected": 2, "added": 0, "duplicates": 0}
    assert [(row["film"], row["text"], row["words"]) for row in rows_of(out)] == [
        ("a.srt", "Hello there", 2),
        ("d.srt", "One two three", 3),
    ]


def test_both_stream_resume_and_append(site, source, out):
    step = importlib.import_module("words").CountWords
    options = {"kind": "srt", "steps": [step(least=1)], "rename": {"film": "name"}}
    write(source, {"a.srt": cues("Hello there", "Oh")})
    assert dsio.convert(source, out, dry_run=True, **options).plan["rows"][1]["words"] == "1"
    assert [dsio.convert(source, out, **options).units["converted"] for _ in range(2)] == [1, 0]
    dsio.convert(write(source, {"b.srt": cues("Bye")}), out, mode="append", **options)
    assert dsio.load_from_disk(out)["train"]["words"] == [2, 1, 1]
    assert list(dsio.load_dataset(source, split="train", streaming=True, **options)) == rows_of(out)
    with pytest.raises(dsio.DsioError, match="another job"):
        dsio.convert(source, out, **options | {"steps": [step(least=2)]})
    with pytest.raises(dsio.DsioError, match=r"--kind takes one of auto, tar, folder, .*, export, srt; not 'str'"):
        dsio.convert(source, out, kind="str")


def test_the_source_is_detected_and_a_step_keeps_state(site, source, out):
    write(source, {"a.srt": cues("Hello", "Hello", "Bye")})
    dsio.convert(source, out, steps=[importlib.import_module("repeats").DropRepeats()])
    assert [row["text"] for row in rows_of(out)] == ["Hello", "Bye"]


def test_the_source_of_manifests_reads_its_media(site, source, out, monkeypatch):
    monkeypatch.setitem(registry.LAYOUTS, "clips", "clips:Clips")
    dsio.convert(write(source, {"clips.list": "shot;n\na.png;1\n", "a.png": png(0)}), out, kind="clips", media="embed")
    assert rows_of(out) == [{"image": png(0), "n": 1}]


PICTURES = """
import dsio

class Pictures(dsio.Unit):
    files: list

    def read(self, reading):
        reading.files.add(self.files)
        paths = [file.url for file in self.files] + ["/etc/hostname"]
        yield from reading.rows(({"image": path} for path in paths), self.files[0], features={"image": dsio.Image()})

class Forgetful(dsio.Source):
    def plan(self, request):
        request.files.sort(key=lambda file: file.name)  # it is a list
        return dsio.Plan([Pictures("train", 1, request.files)], [file.url for file in request.files])
"""


def test_a_source_can_name_only_listed_media_and_cannot_take_a_file_in_twice(tmp_path, source, out, monkeypatch):
    monkeypatch.syspath_prepend(install(tmp_path / "site", {"pictures.py": PICTURES}, {"mine": "pictures:Forgetful"}))
    options = {"kind": "mine", "media": "embed", "max_rejected": 1}
    report = dsio.convert(write(source, {"a.png": png(0)}), out, **options)
    assert (rows_of(out), report.samples["rejected"]) == ([{"image": png(0)}], 1)
    with pytest.raises(dsio.DsioError, match=r"a\.png, which .* is in the dataset already"):
        dsio.convert(source, out, mode="append", **options)


class Greedy(dsio.Step):
    gpus = 3

    def apply(self, batch):
        return batch


def test_a_step_that_no_embedded_node_can_run_is_an_error_and_no_wait(out):
    with pytest.raises(dsio.DsioError, match="no node has the 1 CPUs and 3 GPUs"):
        dsio.save_to_disk([{"n": 1}], out, steps=[Greedy], engine="ray")


DETECTED = """
from dsio import plugins

class Clips(plugins.Source):
    title = "clip lists"
    opens_archives = True
    tar_member_pattern = r"clips\\.list"

    def recognises(self, request):
        return any(file.name.endswith("clips.list") for file in request.without_media)

    def plan(self, request):
        tables = [file for file in request.without_media if file.name.endswith("clips.list")]
        manifests = [plugins.Manifest(table, file_columns={"shot": "image"}, delimiter=";") for table in tables]
        return plugins.plan_manifests(request, manifests)

class Greedy(Clips):
    def recognises(self, request):
        return True

class Failing(Clips):
    def recognises(self, request):
        raise KeyError("oops")
"""
CLIPS = {"clips.list": "shot;n\na.png;1\nb.png;2\n", "a.png": png(0), "b.png": png(1)}


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    files = {"detected.py": DETECTED, "crashing.py": "raise RuntimeError('no GPU')"}
    yield lambda **entry_points: monkeypatch.syspath_prepend(install(tmp_path / "site", files, entry_points))
    sys.modules.pop("detected", None)


@pytest.mark.parametrize("archive", [None, "zip", "tar", "gztar"])
def test_a_plug_in_is_detected_and_can_plan_manifests(plug_in, tmp_path, source, out, archive):
    plug_in(clips="detected:Clips")
    write(source, CLIPS)
    report = dsio.convert(shutil.make_archive(tmp_path / "all", archive, source) if archive else source, out)
    assert report.notes[0] == "The source is read as clip lists (--kind clips)."
    assert ([row["n"] for row in rows_of(out)], report.warnings) == ([1, 2], [])


def test_two_sources_that_claim_the_same_files_are_refused_until_one_is_named(plug_in, tmp_path, source, out):
    plug_in(clips="detected:Clips", greedy="detected:Greedy")
    with pytest.raises(dsio.DsioError, match="choose with --kind clips or --kind greedy"):
        dsio.convert(write(source, CLIPS), out)
    with pytest.raises(dsio.DsioError, match="choose with --kind coco or --kind greedy"):
        dsio.convert(write(tmp_path / "coco", published.coco().files), out)
    assert dsio.convert(source, out, kind="clips").samples["written"] == 2


@pytest.mark.parametrize(
    ("name", "target", "reason"),
    [
        ("mine", "crashing:Any", "no GPU"),
        ("mine", "detected:Absent", "cannot load detected:Absent"),
        ("mine", "detected:plugins", "no subclass of dsio.Source"),
        ("mine", "detected:Failing", "KeyError('oops')"),
        ("coco", "detected:Greedy", "the name of a built-in source"),
    ],
)
def test_a_broken_plug_in_stops_detection_but_no_named_reader(plug_in, tmp_path, source, out, name, target, reason):
    plug_in(**{name: target})
    refusal = f"the plug-in {name} is broken.*{re.escape(reason)}.*--kind"
    with pytest.raises(dsio.DsioError, match=refusal):
        dsio.convert(write(source, {"a.png": png(0)}), out)
    assert not out.exists()
    assert dsio.convert(source, tmp_path / "named", kind="folder").warnings == []
    with pytest.raises(dsio.DsioError, match=refusal):
        dsio.convert(write(tmp_path / "films", {"a.srt": cues("Hi")}), tmp_path / "refused")


def test_a_built_in_layout_needs_only_its_line_in_the_registry(plug_in, source, out, monkeypatch):
    plug_in()
    monkeypatch.setitem(registry.LAYOUTS, "clips", "detected:Clips")
    assert "--kind clips" in dsio.convert(write(source, CLIPS), out).notes[0]


class FirstOfEachText(dsio.Step):
    """Drops a row if an earlier row of its unit had the same text."""

    def run(self, batches, context):
        seen = set()
        for batch in batches:
            keep = []
            for text in batch.columns["text"].to_pylist():
                keep.append(text not in seen)
                seen.add(text)
            if not all(keep):
                context.warn("repeats", "some texts are repeated")
            yield batch.filter(keep)


class OneRowAtATime(dsio.Step):
    traits = plugins.Traits(phase=plugins.Phase.FILTER, may_drop_rows=False)

    def run(self, batches, context):
        return (batch.slice(row, row + 1) for batch in batches for row in range(len(batch)))


def texts(folder, *values):
    return write(folder, {"a.jsonl": "".join(json.dumps({"text": value}) + "\n" for value in values)})


def test_a_step_that_overrides_run_keeps_state_between_batches(source, out):
    options = {"steps": [FirstOfEachText, OneRowAtATime]}  # The second step's phase puts it first.
    report = dsio.convert(texts(source, *"abacb"), out, **options)
    assert [row["text"] for row in rows_of(out)] == list("abc")
    assert (report.samples["filtered"], report.warnings) == (2, ["some texts are repeated"])
    assert dsio.convert(source, out, **options).units["converted"] == 0
    assert list(dsio.load_dataset(source, split="train", streaming=True, **options)) == rows_of(out)


def test_an_edit_to_run_changes_the_fingerprint():
    def fingerprint(body):
        names = {"__name__": "__main__", "dsio": dsio}
        exec(f"class Mine(dsio.Step):\n def run(self, batches, context): {body}", names)
        return names["Mine"]().fingerprint()

    assert fingerprint("return batches") == fingerprint("return batches") != fingerprint("return filter(len, batches)")


class NumberRows(dsio.Step):
    """Numbers the rows of a unit, and fails midway for as long as a file exists."""

    def __init__(self, obstacle):
        self.obstacle = obstacle

    def run(self, batches, context):
        for number, row in enumerate(OneRowAtATime().run(batches, context)):
            if number == 150 and self.obstacle.exists():
                raise dsio.DsioError("interrupted")
            yield row.with_column("number", [number])


def test_a_stateful_step_sees_its_whole_unit_again_after_an_interruption(tmp_path, source, out):
    write(source, {"a.jsonl.gz": gzip.compress(b'{"text": "%b"}\n' % (b"x" * 50_000) * 200)})
    options = {"steps": [NumberRows(tmp_path / "obstacle")], "shard_size": "1MB", "engine": "local"}
    (tmp_path / "obstacle").touch()
    with pytest.raises(dsio.DsioError, match="interrupted"):
        dsio.convert(source, out, **options)
    (tmp_path / "obstacle").unlink()
    dsio.convert(source, out, **options)
    assert [row["number"] for row in rows_of(out)] == list(range(200))


class FirstBatch(dsio.Step):
    def run(self, batches, context):
        yield next(batches)


class Twice(dsio.Step):
    traits = plugins.Traits(may_add_rows=True)

    def run(self, batches, context):
        for batch in batches:
            context.progress.added += len(batch)
            yield batch
            yield batch


def test_every_row_is_counted_when_a_step_returns_early_or_adds_rows(source, out):
    report = dsio.convert(texts(source, *"abc"), out, steps=[OneRowAtATime, FirstBatch, Twice])
    assert rows_of(out) == [{"text": "a"}] * 2
    assert report.samples == {"read": 3, "written": 2, "filtered": 2, "rejected": 0, "added": 1, "duplicates": 0}


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (lambda batch: [batch, batch], "gave more rows than it took"),
        (lambda batch: [], "dropped rows, although"),
        (lambda batch: [batch.columns], "run must yield a dsio.Batch, not dict"),
    ],
)
def test_a_step_is_held_to_its_traits(source, out, outputs, message):
    class Wrong(dsio.Step):
        traits = plugins.Traits(may_drop_rows=False)

        def run(self, batches, context):
            for batch in batches:
                yield from outputs(batch)

    with pytest.raises(dsio.DsioError, match=message):
        dsio.convert(texts(source, "a"), out, steps=[Wrong], engine="local")


def test_no_built_in_step_ties_job_ids_to_the_source_code_of_dsio():
    for module in pkgutil.iter_modules(dsio.steps.__path__):
        importlib.import_module(f"dsio.steps.{module.name}")
    built_in = [step for step in dsio.Step.__subclasses__() if step.__module__.startswith("dsio.")]
    assert built_in and [step for step in built_in if step.fingerprint is dsio.Step.fingerprint] == []
