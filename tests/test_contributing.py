"""The examples in CONTRIBUTING.md work when they are added to a copy of the source, as the page says."""

import re
import shutil
import subprocess
import sys
import textwrap

import pytest

import dsio
from tests.support.build import ROOT, png, write


def insert_before(file, anchor, text):
    source = file.read_text()
    assert source.count(anchor) == 1
    file.write_text(source.replace(anchor, text + anchor))


@pytest.fixture(scope="module")
def convert_with_examples(tmp_path_factory):
    page = (ROOT / "CONTRIBUTING.md").read_text()
    _, option, step, layout, registration = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    package = shutil.copytree(ROOT / "dsio", tmp_path_factory.mktemp("clone") / "dsio")
    write(package, {"steps/min_words.py": step, "sources/layouts/label_list.py": layout})
    insert_before(package / "sources/registry.py", '    "export":', f"    {registration}")
    insert_before(package / "options/select.py", "TEXT, Parser,", "COUNT, ")
    insert_before(package / "options/select.py", "class ColumnArguments", textwrap.indent(option, "    "))
    with (package / "options/select.py").open("a") as file:
        file.write("    min_words: int | None\n")

    def convert(*arguments):
        command = [sys.executable, "-m", "dsio", "convert", *arguments]
        return subprocess.run(command, cwd=package.parent, capture_output=True, text=True)

    return convert


def test_the_step_has_a_flag_that_an_append_inherits(convert_with_examples, source, out):
    write(source, {"a.jsonl": '{"txt": "one"}\n{"txt": "one two"}\n'})
    assert convert_with_examples(source, out, "--min-words", "2").returncode == 0
    write(source, {"b.jsonl": '{"txt": "three four"}\n{"txt": "three"}\n'})
    assert convert_with_examples(source, out, "--append").returncode == 0
    assert dsio.load_from_disk(out)["train"]["txt"] == ["one two", "three four"]


def test_a_column_that_the_step_needs_and_no_sample_has_is_refused(convert_with_examples, source, out):
    result = convert_with_examples(write(source, {"a.jsonl": '{"n": 1}\n'}), out, "--min-words", "2")
    assert result.returncode != 0
    assert "a step needs the column 'txt', which no sample has" in result.stderr
    with pytest.raises(dsio.DsioError):
        dsio.load_from_disk(out)


def test_the_layout_is_detected(convert_with_examples, source, out):
    write(source, {"test/labels.lst": "a.png\tdog\nb.png\tcat\n", "test/a.png": png(0), "test/b.png": png(1)})
    result = convert_with_examples(source, out)
    assert result.returncode == 0, result.stderr
    rows = dsio.load_from_disk(out)["test"]
    assert rows.features == {"image": dsio.Image(), "label": dsio.ClassLabel(["cat", "dog"])}
    assert rows["label"] == [1, 0]
