"""Checks that everything that follows from an option's declaration agrees with it."""

import subprocess
import sys

import pytest
import typer

from dsio.cli.main import app
from dsio.options import GROUPS, OPTIONS, Options, commands
from dsio.options.read import ReadOptions
from dsio.storage.checksums import digest
from tests.support.build import run

COMMANDS = typer.main.get_command(app).commands


def test_convert_has_a_typed_keyword_argument_for_each_option():
    assert set(commands.options_of(commands.ConvertArguments)) == set(OPTIONS)


def test_every_typed_keyword_argument_is_an_option():
    classes = [value for name, value in vars(commands).items() if name.endswith("Arguments")]
    assert {name for arguments in classes for name in commands.options_of(arguments)} == set(OPTIONS)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_help_text_is_a_sentence(name):
    texts = [COMMANDS[name].help.splitlines()[0], *(parameter.help for parameter in COMMANDS[name].params)]
    assert [text for text in texts if not (text[0].isupper() and text.endswith("."))] == []


def test_help_is_grouped_by_topic():
    headings = [line for line in run("convert", "--help").stdout.splitlines() if line[:1].isupper()]
    assert headings[1:] == ["Arguments:", "Options:", *(f"{group.topic}:" for group in GROUPS)]


def test_the_declarations_load_no_heavy_library():
    code = "import sys, dsio.options.commands; print(*{'numpy', 'pyarrow', 'fsspec'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_read_options_enter_a_job_id_in_their_stored_form():
    options = Options.parse({"header": "a,b", "split": "test", "kind": "table", "drop_labels": False, "workers": 2})
    stored = {"kind": "table", "split": "test", "header": ["a", "b"]}
    assert digest(options.group(ReadOptions).non_default()) == digest(stored)


def test_an_option_turns_on_its_step_once():
    assert Options.parse({"probe": False}).step_classes() == []
    assert Options.parse({"image": "png", "audio": "flac"}).step_classes() == ["dsio.steps.transcode:Transcode"]
