"""What a function depends on beyond its own source: the user's other modules, and global variables."""

import importlib
import json
import sys
import textwrap
from functools import partial
from subprocess import check_output

import pytest

from dsio.user_code import dependencies, running
from tests.support.build import write

RULES = "def fix(text):\n    return text.upper()\n"


@pytest.fixture
def load(tmp_path_factory, monkeypatch):
    """Write these files into a new folder, forget the modules of the last one, and import the function `f`."""
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] in ("clean", "rules", "middle", "pack")]:
            del sys.modules[name]

    def load(files, module="clean"):
        forget()
        sys.path[0] = str(write(tmp_path_factory.mktemp("code"), files))
        return importlib.import_module(module).f

    yield load
    forget()


@pytest.mark.parametrize(
    ("files", "changed"),
    [
        ({"clean.py": "import rules\ndef f(row): return rules.fix(row)"}, "rules.py"),
        ({"clean.py": "from rules import fix\nf = lambda row: fix(row)"}, "rules.py"),
        ({"clean.py": "def f(row):\n    from rules import fix\n    return fix(row)"}, "rules.py"),
        ({"clean.py": "import importlib\ndef f(row): return importlib.import_module('rules').fix(row)"}, "rules.py"),
        ({"clean.py": "def f(row): import middle", "middle.py": "import clean, rules"}, "rules.py"),
        ({"clean.py": "def f(row): from pack.inner import rules"}, "pack/inner/rules.py"),
        ({"clean.py": "def f(row): import pack.a", "pack/a.py": ""}, "pack/__init__.py"),
        ({"clean.py": "from pack import f", "pack/__init__.py": "def f(row): from . import rules"}, "pack/rules.py"),
        ({"clean.py": "import functools, rules\nf = functools.partial(map, rules.fix)"}, "rules.py"),
        ({"clean.py": "import functools, rules\n@functools.cache\ndef f(row): return rules.fix(row)"}, "rules.py"),
        ({"clean.py": "import rules\nclass f:\n    def __call__(self, row): return rules.fix(row)"}, "rules.py"),
        (
            {"clean.py": "import rules, threading\nclass A:\n    def go(self): pass\na = A()\na.lock = threading.Lock()"
             "\nf = a.go"},
            "rules.py",
        ),
    ],
)  # fmt: skip
def test_a_module_counts_by_its_code_and_not_by_its_place_or_its_comments(load, files, changed):
    restyled = '"""Rules."""\n\n\ndef fix(\n  text,\n):  # loud\n  "Shout."\n  return (text\n    .upper())\n'
    first, same, other = (
        dependencies(load(files | {changed: text})) for text in (RULES, restyled, RULES.replace("upper", "title"))
    )
    assert first == same != other


def test_libraries_do_not_count_and_nothing_is_imported(load):
    files = {"clean.py": "import json, numpy, dsio\ndef f(row): import pack.a, absent", "pack/a.py": "1 / 0"}
    assert list(dependencies(load(files | {"pack/__init__.py": "1 / 0"}))) == ["clean", "pack", "pack.a"]
    assert dependencies(json.dumps) == {}


@pytest.mark.parametrize(
    "code",
    [
        "K = GIVEN\ndef f(row): return [K for _ in row]",
        "import rules\nrules.K = GIVEN\ndef f(row): return rules.get()",
        "import argparse\nargs = argparse.Namespace(k=GIVEN, workers=OTHER)\ndef f(row): return args.k",
        "config = {'k': GIVEN, 'workers': OTHER}\ndef f(row): return config['k']",
        "import numpy\nK = numpy.full(3, GIVEN)\ndef f(row): return K.sum()",
        "import re\nK = re.compile('a' * GIVEN)\ndef f(row): return K.match(row)",
        "import threading\nK = [threading.Lock(), GIVEN]\ndef f(row): return K",
        "class C:\n    k = GIVEN\nclass f(C):\n    def __call__(self, row): return self.k",
        "def make(k): return lambda: k\ng = make(GIVEN)\ndef f(row): return g()",
        "def main():\n    global K\n    K = GIVEN\nmain()\ndef f(row): return K",
        "K = GIVEN\nAPI_KEY = str(OTHER)\ndef f(row): return K, API_KEY",
        "import pathlib\nK = pathlib.Path(__file__).parent / str(GIVEN)\ndef f(row): return K",
    ],
)
def test_a_global_counts_if_the_function_reads_it(load, monkeypatch, code):
    def found(given, other):
        monkeypatch.setattr(sys, "argv", [given, other])
        start = "import sys\nGIVEN, OTHER = sys.argv\n"
        return dependencies(load({"clean.py": start + code, "rules.py": "def get(): return K"}))

    assert found(1, 1) == found(1, 2) != found(2, 1)


def test_a_scripts_globals_are_the_same_in_every_process(tmp_path):
    script = """
        import dataclasses, enum, json, logging, random, sys, numpy, dsio.user_code
        Mode = enum.Enum("Mode", "a b")
        @dataclasses.dataclass
        class Settings:
            words: set
            mode: Mode = Mode.a
        WORDS = set(sys.argv[1])
        SEEN, SETTINGS = dict.fromkeys(WORDS), Settings(WORDS)
        LOG, RANDOM = logging.getLogger("x"), [random.Random(), numpy.random.default_rng()]
        def f(row): return WORDS, SEEN, SETTINGS, LOG, RANDOM, row in {"a", "b", "c"}
        print(json.dumps(dsio.user_code.dependencies(f)))
    """
    path = write(tmp_path, {"script.py": textwrap.dedent(script)}) / "script.py"
    first, same, other = (json.loads(check_output([sys.executable, path, text])) for text in ("abcdef", "fedcba", "a"))
    assert first == same
    assert [name for name in first if first[name] != other[name]] == [
        f"__main__:{name}" for name in ("SEEN", "SETTINGS", "WORDS")
    ]


def test_what_a_function_changes_itself_does_not_count(load):
    code = "CACHE, MODEL = {}, None\ndef f(row):\n    global MODEL\n    MODEL = CACHE[row] = MODEL or row"
    function = load({"clean.py": code})
    before = dependencies(function)
    for row in "ab":
        with running([function]):
            function(row)
        assert dependencies(function) == before
    sys.modules["clean"].CACHE["a"] = "by hand"
    assert dependencies(function) != before


def test_a_module_that_was_edited_after_its_import_counts_as_it_runs(load):
    files = {"clean.py": "import rules\ndef f(row): return rules.fix(row)", "rules.py": RULES.replace("upper", "title")}
    fresh, function = dependencies(load(files)), load(files | {"rules.py": RULES})
    with open(sys.modules["rules"].__file__, "w") as file:
        file.write(files["rules.py"])
    assert dependencies(function) != fresh


def test_a_notebooks_imports_count(load):
    def found(rules):
        load({"clean.py": "f = None", "rules.py": rules})
        exec("def f(scale, row):\n    import rules", cell := {"__name__": "notebook"})
        return dependencies(partial(cell["f"], 2))

    assert found(RULES) == found(RULES + "# a remark") != found(RULES + "K = 1")
