"""Telling a changed function of the user's from the same one."""

import sys
from functools import partial, reduce
from types import ModuleType

import pytest

import dsio
from dsio.errors import DatasetError, OptionError
from dsio.storage.checksums import digest
from dsio.user_code import identify, value_identity
from tests.support.build import classes, numbered_tars, write


def notebook(cell, **values):
    """The function `f` of a cell, which has no file."""
    names = {"__name__": "notebook", **values}
    exec(cell, names)
    return names["f"]


def nested(value, depth):
    return reduce(lambda inner, _: {"inner": inner}, range(depth), value)


def with_settings(settings):
    return identify(partial(print, settings)).code


@pytest.mark.parametrize("depth", [1, 5, 30])
def test_settings_count_at_any_depth(depth):
    assert with_settings(nested(1, depth)) == with_settings(nested(1, depth)) != with_settings(nested(2, depth))


def test_settings_that_hold_themselves_or_share_their_parts():
    def tangled(value):
        ring = [value]
        ring.append(ring)
        return reduce(lambda inner, _: [inner, inner], range(60), ring)

    assert with_settings(tangled(1)) == with_settings(tangled(1)) != with_settings(tangled(2))


def test_settings_too_deep_to_walk_are_never_the_same():
    assert with_settings(nested(1, 5000)) != with_settings(nested(2, 5000))


def test_a_model_counts_by_its_weights():
    import torch

    def model(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(2, 2))).bfloat16()

    first, same, other = model(0), model(0), model(1)
    assert with_settings(first) == with_settings(same) != with_settings(other)


@pytest.mark.parametrize(
    "cell",
    [
        "def f(row): return K",
        "def f(row): return sum(K * n for n in row)",
        "def f(row): return (lambda: lambda: K)()()",
        "def h(): return K\ndef g(): return h()\ndef f(row): return g()",
        "def g(k=K): return k\ndef f(row): return g()",
        "def g(k): return lambda: k\nh = g(K)\ndef f(row): return h()",
        "def g(n): return f(n - 1) if n else K\ndef f(row): return g(row)",
        "from functools import partial\ndef g(n): return h() + K\nh = partial(g, 1)\ndef f(row): return h()",
        "from functools import cache\n@cache\ndef g(): return K\ndef f(row): return g()",
        "class C:\n    def get(self): return K\ndef f(row): return C().get()",
        "class C:\n    k = K\ndef f(row): return C.k",
        "class C:\n    @staticmethod\n    def get(): return K\ndef f(row): return C.get()",
        "class C:\n    @property\n    def k(self): return K\nc = C()\ndef f(row): return c.k",
        "from dataclasses import dataclass\n@dataclass\nclass C:\n    k: int = K\ndef f(row): return C().k",
    ],
)
def test_a_notebooks_function_counts_by_the_globals_that_it_reaches(cell, monkeypatch):
    def code(**values):
        module = ModuleType("notebook")
        monkeypatch.setitem(sys.modules, "notebook", module)
        vars(module).update(values)
        exec(cell, vars(module))
        return identify(module.f).code

    assert code(K=1, unused=1) == code(K=1, unused=2) != code(K=2, unused=1)


def test_what_was_fully_seen_keeps_the_identity_that_stored_datasets_know():
    assert digest(value_identity({"files": ["a", "b"], "part": (1, {2})})) == "8474260255109765"
    function = notebook("def g(): return 1\ndef f(row): return g() + K", K=1)
    assert value_identity(function)[1] == value_identity([function.__globals__["g"].__code__, 1])


def test_a_changed_global_is_another_job(source, out):
    cell = "def f(row): return {'cls': sum(K for _ in range(row['cls']))}"
    dsio.convert(numbered_tars(source, 1), out, map=notebook(cell, K=1), engine="local")
    with pytest.raises(DatasetError, match="another job"):
        dsio.convert(source, out, map=notebook(cell, K=2), engine="local")
    assert classes(out) == list(range(5))


def test_a_module_that_raises_on_import_is_named(source, out, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write(tmp_path, {"needs_a_key.py": "\n{}['KEY']"}))
    with pytest.raises(OptionError, match=r"needs_a_key:f for --map: KeyError: 'KEY' \(.*key\.py, line 2\)"):
        dsio.convert(numbered_tars(source, 1), out, map="needs_a_key:f")
