"""Running an update's map again: it skips the rows that have had it, and never builds on its own results."""

import functools
import importlib
import random
import sys

import pytest

import dsio
from tests.support.build import assert_tidy, run, snapshot, write

ADD = "def add(row):\n    return {'text': 'a ' + row['text']}\n"


def append(out, numbers, **options):
    rows = [{"id": number, "text": f"t{number}"} for number in numbers]
    dsio.save_to_disk({"train": rows}, out, mode="append", **options)


def column(out, name="text"):
    return dsio.load_from_disk(out)["train"][name]


@pytest.fixture
def three(out):
    append(out, range(3))
    return out


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Write the user's modules and import `mine` afresh, as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for path in tmp_path.glob("*.py"):
            sys.modules.pop(path.stem, None)

    def load_mine(**sources):
        write(tmp_path, {f"{name}.py": source for name, source in sources.items()})
        forget()
        importlib.invalidate_caches()
        return importlib.import_module("mine")

    yield load_mine
    forget()


def assert_refused(out, **options):
    before, values = dsio.versions(out), column(out)
    for dry_run in (True, False):
        with pytest.raises(dsio.DsioError, match=r"applied twice.*--overwrite"):
            dsio.update(out, dry_run=dry_run, **options)
    assert (dsio.versions(out), column(out)) == (before, values)
    assert_tidy(out)


def test_the_command_refuses_after_a_new_comment(three, tmp_path):
    def update(source, *flags):
        write(tmp_path, {"mine.py": source})
        return run("update", three, "--map", "mine:add", *flags, cwd=tmp_path)

    assert update(ADD).returncode == 0
    append(three, [3])
    refused = update(f"# A remark.\n{ADD}")
    assert (refused.returncode != 0, "--overwrite" in refused.stderr) == (True, True)
    assert update(f"# A remark.\n{ADD}", "--where", "id = 3").returncode == 0
    assert column(three) == ["a t0", "a t1", "a t2", "a t3"]


@pytest.mark.parametrize(
    ("source", "name", "options"),
    [
        (f"# A remark.\n{ADD}", "add", {}),
        (f"# A remark.\n{ADD}", "add", {"reads": "text"}),
        (ADD, "add", {"reads": "id,text"}),
        (ADD, "add", {"features": {"text": "string"}}),
        (ADD.replace("'a '", "'the '"), "add", {}),
        (ADD.replace("add", "renamed"), "renamed", {}),
        ("def add(row):\n    return {**row, 'text': 'a {text}'.format(**row)}\n", "add", {}),
        ("def add(row):\n    row['text'] = 'a ' + row.get('text')\n    return row\n", "add", {}),
        ("def add(batch):\n    return {'text': ['a ' + text for text in batch['text']]}\n", "add", {"batch_size": 2}),
    ],
)
def test_a_changed_map_does_not_read_its_own_results(three, load, source, name, options):
    dsio.update(three, map=load(mine=ADD).add)
    changed = getattr(load(mine=source), name)
    assert_refused(three, map=changed, **options)
    dsio.update(three, map=changed, overwrite=True, **options)
    assert column(three)[0] in ("a a t0", "the a t0")
    assert dsio.update(three, map=changed, **options).samples["read"] == 0


def test_a_changed_map_that_does_not_read_its_results_runs_again(three, load):
    source = "import rules\n\ndef shout(row):\n    return {**row, 'loud': rules.fix(row['text'])}\n"
    dsio.update(three, map=load(mine=source, rules="def fix(text):\n    return text.upper()\n").shout)
    assert dsio.update(three, map=load().shout).samples["read"] == 0
    dsio.update(three, map=load(rules="def fix(text):\n    return text + '!'\n").shout)
    assert column(three, "loud") == ["t0!", "t1!", "t2!"]
    dsio.update(three, map=load(mine=source.replace("['text']", "['text'][1:]")).shout)
    assert column(three, "loud") == ["0!", "1!", "2!"]


def test_a_change_to_an_imported_module_does_not_apply_a_map_twice(three, load):
    source = "import rules\n\ndef add(row):\n    return {'text': rules.PREFIX + row['text']}\n"
    dsio.update(three, map=load(mine=source, rules="PREFIX = 'a '\n").add)
    assert_refused(three, map=load(rules="PREFIX = 'the '\n").add)


def scaled(row, factor):
    return {"scaled": factor * row["id"]}


def prefixed(row, prefix):
    return {"text": prefix + row["text"]}


def test_a_map_with_other_arguments(three):
    for factor in (2, 3, 2):
        dsio.update(three, map=functools.partial(scaled, factor=factor))
        assert column(three, "scaled") == [0, factor, 2 * factor]
    dsio.update(three, map=functools.partial(prefixed, prefix="a "))
    assert_refused(three, map=functools.partial(prefixed, prefix="the "))


def test_the_map_of_the_conversion_is_not_applied_again(out, load):
    load(mine=ADD, other=ADD.replace("'a '", "'b '"))
    append(out, range(2), map="mine:add")
    assert_refused(out, map="mine:add")
    dsio.update(out, map="other:add")
    assert column(out) == ["b a t0", "b a t1"]


def test_a_save_in_place_does_not_make_a_map_forget_its_results(three, load):
    add, double = load(mine=ADD).add, functools.partial(scaled, factor=2)
    dsio.update(three, map=add)
    dsio.update(three, map=double, where="id = 0")
    dsio.save_to_disk({"train": dsio.load_from_disk(three)["train"].select([2, 0])}, three, mode="overwrite")
    assert_refused(three, map=add)
    dsio.update(three, map=double)
    assert (column(three), column(three, "scaled")) == (["a t2", "a t0"], [4, 0])


def test_another_map_may_read_the_results(three):
    dsio.update(three, map=lambda row: {"text": row["text"].upper()})
    dsio.update(three, map=lambda row: {"text": row["text"] + "!"})
    assert column(three) == ["T0!", "T1!", "T2!"]


def failing_map(folder):
    """Return a map that fails on the rows for whose ids the folder has a file."""

    def add(row):
        if (folder / f"broken-{row['id']}").exists():
            raise ConnectionError("the service is down")
        return {"text": "a " + row["text"]}

    return add


def test_the_same_command_tries_its_failed_rows_again(three, tmp_path):
    add = failing_map(write(tmp_path, {"broken-1": ""}))
    dsio.update(three, map=add, max_rejected="40%")
    assert column(three) == ["a t0", "t1", "a t2"]
    before = snapshot(three)
    again = dsio.update(three, map=add, max_rejected="40%")
    assert (again.samples["read"], again.samples["rejected"], snapshot(three)) == (1, 1, before)
    (tmp_path / "broken-1").unlink()
    assert (dsio.update(three, map=add).samples["read"], column(three)) == (1, ["a t0", "a t1", "a t2"])
    assert_tidy(three)


def test_a_row_that_fails_in_one_column_changes_in_none(three):
    def both(row):
        return {"text": "a " + row["text"], "small": 1000 * (row["id"] == 1)}

    for _ in range(2):
        dsio.update(three, map=both, features={"small": "int8"}, max_rejected=1)
        assert (column(three), column(three, "small")) == (["a t0", "t1", "a t2"], [0, None, 0])


def test_where_limits_a_map_and_a_table(three):
    assert "no row matches" in dsio.update(three, map=lambda row: {"n": 1}, where="id > 7").warnings[0]
    dsio.update(three, map=lambda row: {"n": 1}, where="text = 't1'", reads="id")
    dsio.update(three, table={"id": [0, 1, 2], "n": [5, 6, 7]}, on="id", where=["n is null", "id < 2"])
    assert column(three, "n") == [5, 1, None]
    with pytest.raises(dsio.DsioError, match="did you mean 'text'"):
        dsio.update(three, map=lambda row: {"n": 0}, where="txet != 'a'")


@pytest.mark.parametrize("seed", range(3))
def test_each_row_has_a_map_once_through_deletes_compaction_and_appends(out, tmp_path, seed):
    chance, add = random.Random(seed), failing_map(tmp_path)
    append(out, range(8))
    is_mapped, count = dict.fromkeys(range(8), False), 8
    for step in ["where", "fail", *chance.sample(["append", "shuffle", "delete", "compact", "where", "fail"] * 2, 12)]:
        some = chance.sample(sorted(is_mapped), 2)
        if step in ("append", "shuffle"):
            append(out, range(count, count + 4), **({"shuffle": 1} if step == "shuffle" else {}))
            is_mapped |= dict.fromkeys(range(count, count := count + 4), False)
        elif step == "delete":
            dsio.delete(out, where=[("id", "in", some)])
            is_mapped = {number: done for number, done in is_mapped.items() if number not in some}
        elif step == "compact":
            dsio.compact(out)
        elif step == "where":
            dsio.update(out, map=add, where=[("id", "in", some)])
            is_mapped |= dict.fromkeys(some, True)
        else:
            write(tmp_path, {f"broken-{number}": "" for number in some})
            dsio.update(out, map=add, max_rejected=2)
            is_mapped |= dict.fromkeys(is_mapped.keys() - set(some), True)
            for number in some:
                (tmp_path / f"broken-{number}").unlink()
        expected = {number: f"{'a ' * done}t{number}" for number, done in is_mapped.items()}
        assert dict(zip(column(out, "id"), column(out), strict=True)) == expected, step
    dsio.update(out, map=add)
    assert column(out) == [f"a t{number}" for number in column(out, "id")]
    assert dsio.verify(out).problems == []
