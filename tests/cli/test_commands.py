import json
import os
import pty
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from typer.testing import CliRunner

import dsio
from dsio.api.display import ProgressLines
from dsio.cli.main import app
from dsio.runtime.progress import Heartbeat
from dsio.sources.registry import KINDS
from tests.support.build import DSIO, UNIT, classes, jsonl, numbered_tars, png, rows_of, run, tar, video, wav, write
from tests.support.clusters import IS_OLD_RAY

HOSTILE = "<script>alert(1)</script>[bold]\x1b[2J"


def call(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def messy(source, out):
    row = {"file_name": "a.png", "sound_file_name": "a.wav", "clip_file_name": "a.mp4", "label": HOSTILE, HOSTILE: 1}
    write(
        source,
        {
            "a.png": png(0),
            "a.wav": wav(0),
            "a.mp4": video(0),
            "metadata.jsonl": jsonl([row, {"file_name": HOSTILE}]) + "{\n",
        },
    )
    dsio.convert(source, out, max_rejected=2)
    return out


def test_the_report_is_alone_on_stdout(source, out):
    write(numbered_tars(source, 2), {"scene.blend": "x"})
    result = run(
        "convert",
        source,
        out,
        "--json",
        "--filter",
        "cls > 1",
        "--filter",
        "cls < 9",
        "--rename",
        "png=image",
        "--columns",
        "image,cls",
    )
    report = json.loads(result.stdout)
    assert (report["samples"], report["ignored"]) == (
        {"read": 10, "written": 7, "filtered": 3, "rejected": 0, "added": 0, "duplicates": 0},
        1,
    )
    assert {"splits", "units", "engine", "nodes", "seconds", "warnings"} <= report.keys()
    assert "warning: ignored 1 file" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["nowhere", "out"], 1),
        (["bad.tar", "out"], 1),
        (["out"], 2),
        (["bad.tar", "out", "--format", "csv"], 2),
        (["bad.tar", "out", "--append", "--overwrite"], 2),
        (["bad.tar", "out", "--map", "no:thing"], 2),
    ],
)
def test_a_failure_is_one_line_and_a_status(tmp_path, arguments, status):
    result = run("convert", *arguments, cwd=write(tmp_path, {"bad.tar": tar({"a.json": "{"})}))
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (status, "", 1)


def test_info_groups_rejected_samples_by_cause(messy):
    about = json.loads(call("info", messy, "--json").stdout)
    assert {cause: [sample["key"] for sample in samples] for cause, samples in about["rejected"].items()} == {
        "missing file": ["line 2"],
        "invalid JSON": ["line 3"],
    }
    assert (about["splits"]["train"]["rows"], about["format_version"]) == (1, 2)


@pytest.mark.parametrize("command", ["info", "head"])
def test_text_from_the_data_cannot_steer_the_terminal(messy, command):
    shown = call(command, messy).stdout
    assert ("\x1b" in shown, "[bold]\\x1b[2J" in shown) == (False, True)


def test_the_preview_needs_no_network_and_text_stays_text(messy, tmp_path):
    assert call("preview", messy, "-o", tmp_path / "page.html").exit_code == 0
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda name, attributes: tags.append((name, dict(attributes))),
        texts.append,
    )
    parser.feed((tmp_path / "page.html").read_text())
    names = [name for name, _ in tags]
    assert [names.count(name) for name in ("img", "audio", "svg", "script", "link")] == [7, 1, 1, 0, 0]
    assert all(attributes.get("src", "data:").startswith("data:") for _, attributes in tags)
    assert {HOSTILE, "missing file"} <= set(texts)


def test_verify_and_gc(source, out):
    dsio.convert(numbered_tars(source, 1), out)
    assert (call("verify", out).exit_code, call("gc", out, "--older-than", "0s").stdout) == (
        0,
        "Removed 0 files (0 B)\n",
    )
    (shard,) = out.glob("train/*.arrow")
    shard.unlink()
    result = call("verify", out, "--json")
    assert (result.exit_code, json.loads(result.stdout)["problems"]) == (
        1,
        [{"file": f"train/{shard.name}", "problem": "missing"}],
    )


def test_verify_advises_deleting_only_what_is_there(source, out):
    dsio.convert(numbered_tars(source, 1), out)
    (shard,) = out.glob("train/*.arrow")
    shard.write_bytes(b"cut")
    assert "delete the damaged files" in call("verify", out).stderr
    shard.unlink()
    advice = call("verify", out).stderr
    assert ("delete" in advice, "run the command that made the dataset again" in advice) == (False, True)


def test_verify_tells_each_phase_and_its_size(source, out, monkeypatch):
    dsio.convert(write(source, {f"{n}.png": png(n) for n in range(3)}), out)
    shown, tick = [], ProgressLines.tick
    monkeypatch.setattr(ProgressLines, "tick", lambda self, count: (tick(self, count), shown.append(self.status())))
    assert call("verify", out).exit_code == 0
    assert any(re.match(r"verifying \d+ files \(.*B\): \d+ files", line) for line in shown)
    assert any(line.startswith("finding the referenced files: 3 rows") for line in shown)
    assert shown[-1].startswith("checking 3 referenced files: 3 files")


def test_a_rerun_says_whether_anything_changed(source, out):
    def summary():
        return call("convert", source, out, "--shard-size", UNIT).stdout

    numbered_tars(source, 2)
    assert "10 written" in summary()
    again = summary()
    assert (again.startswith("Nothing changed"), "written" in again, "10 rows" in again) == (True, False, True)
    (source / "001.tar").unlink()
    assert "Nothing changed" not in summary()


def test_repeated_lists_add_up(source, out, tmp_path, monkeypatch):
    write(source, {"rows.csv": "1,2,3\n"})
    write(tmp_path, {"more.csv": "a,x,y,z\n1,4,5,6\n", "adding.py": "def f(row): return {'sum': sum(row.values())}"})
    monkeypatch.syspath_prepend(tmp_path)
    call("convert", source, out, "--header", "a,b", "--header", "c", "--columns", "a", "--columns", "b,a")
    call("update", out, "--from", tmp_path / "more.csv", "--on", "a", "--columns", "x", "--columns", "y")
    call("update", out, "--map", "adding:f", "--reads", "b", "--reads", "y")
    assert rows_of(out) == [{"a": 1, "b": 2, "x": 4, "y": 5, "sum": 7}]
    assert call("head", out, "--columns", "a", "--columns", "x").stdout.split()[:2] == ["a", "x"]
    stats = json.loads(call("stats", out, "--json", "--columns", "a", "--columns", "x").stdout)
    assert list(stats["splits"]["train"]["columns"]) == ["a", "x"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("update --from a.csv --from b.csv --on cls", "--from can be given only once"),
        ("delete --from a.csv --from b.csv --on cls", "--from can be given only once"),
        ("delete --from a.csv --on cls --on png", "--on can be given only once"),
        ("update --map a:f --map b:f", "--map can be given only once"),
        ("update --map builtins:dict --columns cls", "--columns is about a table.*--reads"),
        ("update --map builtins:dict --rename a=b", "--rename is about a table"),
        ("update --map builtins:dict --media-root a", "--media-root is about a table"),
        ("delete --where cls>1 --on cls", "--on is about a table"),
        ("delete --where cls>1 --delimiter ;", "--delimiter is about a table"),
    ],
)
def test_an_edit_refuses_a_flag_that_it_would_ignore(source, out, arguments, message):
    dsio.convert(numbered_tars(source, 1), out)
    result = call(*arguments.split(), out)
    assert (result.exit_code, len(dsio.versions(out))) == (2, 1)
    assert re.search(message, result.stderr)


def test_a_job_file(source, out, tmp_path):
    numbered_tars(source, 1)
    job = 'source = "source"\nout = "out"\nshard-size = "1MB"\nfilter = ["cls > 2"]\n'
    job += 'map = "mine:double"\noverwrite = true\n'
    write(
        tmp_path,
        {
            "job.toml": job,
            "typo.toml": job.replace("shard-size", "shard_sise"),
            "mine.py": "def double(row): return {'cls': 2 * row['cls']}",
        },
    )
    assert (run("run", tmp_path / "job.toml", "--quiet").stdout, classes(out)) == ("", [6, 8])
    result = run("run", tmp_path / "typo.toml")
    assert (result.returncode, "did you mean 'shard_size'" in result.stderr) == (2, True)


def test_help_and_version():
    assert ("Examples:" in call("convert", "--help").stdout, call("--version").stdout) == (
        True,
        f"dsio {dsio.__version__}\n",
    )


def test_progress_tells_rows_bytes_rate_time_and_rejected():
    display = ProgressLines()
    display.phase("converting")
    display.update(Heartbeat(1200, 5_000_000, 2), 0.25)
    assert re.fullmatch(r"converting: 25%, 1,200 rows, 5\.0 MB, .*B/s, 0:00:\d\d left, 2 rejected", display.status())


def test_a_terminal_gets_a_live_bar(source, out):
    reader, terminal = pty.openpty()
    subprocess.run(
        [*DSIO, "convert", numbered_tars(source, 1), out],
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
        check=True,
    )
    assert "━" in os.read(reader, 2**16).decode(errors="replace")


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.skipif(IS_OLD_RAY, reason="to find free ports, an old Ray binds to all interfaces, without listening")
def test_an_embedded_ray_stays_on_loopback_and_out_of_the_home(source, out, tmp_path):
    # In a network namespace of its own, so that a fault here could reach nothing.
    isolated = ["unshare", "--net", "--map-root-user"]
    if subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    up = "import fcntl, os, socket, struct, sys; "
    up += "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH14x', b'lo', 0x41)); "
    up += "os.execvp(sys.argv[1], sys.argv[1:])"
    (home := tmp_path / "home").mkdir()
    bare = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {"HOME": str(home)}
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind", "-o", tmp_path / "trace"]
    result = subprocess.run(
        [
            *isolated,
            DSIO[0],
            "-c",
            up,
            *trace,
            *DSIO,
            "convert",
            numbered_tars(source, 1),
            out,
            "--engine",
            "ray",
            "-q",
        ],
        env=bare,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr, list(home.iterdir())) == (0, "", [])
    calls = [
        line for line in (tmp_path / "trace").read_text().splitlines() if "AF_INET" in line and "htons(0)" not in line
    ]
    assert calls
    assert [line for line in calls if not re.search(r'"(::ffff:)?127\.0\.0\.1"|"::1"', line)] == []


def test_help_names_every_kind_and_loads_no_library():
    result = run("convert", "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert [kind for kind in KINDS[1:] if kind not in result.stdout] == []
    assert ("typer" in result.stderr, "numpy" in result.stderr, "pyarrow" in result.stderr) == (True, False, False)


def test_a_command_with_only_text_and_switches_does_not_load_pydantic(source, out):
    result = run(
        "convert", source, out, "--append", "--overwrite", "--media", "embed", env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    assert ("give --append or --overwrite, not both" in result.stderr, "pydantic" in result.stderr) == (True, False)
