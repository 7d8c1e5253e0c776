"""Random lives of a dataset, against a model that is a few lists."""

import itertools
import os
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import duckdb
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import dsio
from tests.support.build import png, rows_of, samples, tar
from tests.support.interrupt import is_killed_at

KILLS = st.none() | st.integers(0, 150)
TAGS = st.sampled_from(["a", "b"])


@dataclass(frozen=True)
class Intake:
    root: Path
    files: dict  # the rows of each, by name


@dataclass(frozen=True)
class Model:
    """A version: what was taken in since the last edit, after the rows that the edit left and what they came from."""

    intakes: tuple = ()
    edited_rows: tuple = ()
    edited: tuple = ()

    @property
    def rows(self):
        return [*self.edited_rows, *(n for it in self.intakes for rows in it.files.values() for n in rows)]


class Refused(Exception):
    pass


def new_files(root, files, intakes):
    """Those that these intakes lack. No content is written twice, so the same rows mean the same file."""
    by_path = {(it.root, name): rows for it in intakes for name, rows in it.files.items()}
    if any(by_path.get((root, name), rows) != rows for name, rows in files.items()):
        raise Refused("has changed since")
    return {name: rows for name, rows in sorted(files.items()) if rows not in by_path.values()}


def after(model, mode, root, files):
    if model is None or mode == "overwrite":
        return Model((Intake(root, dict(sorted(files.items()))),))
    if mode == "append" or any(it.root == root for it in model.edited):
        added = new_files(root, files, model.edited + model.intakes)
        return replace(model, intakes=(*model.intakes, Intake(root, added))) if added else model
    own = next((number for number, it in enumerate(model.intakes) if it.root == root), None)
    if own is None:
        raise Refused("another job")
    before, later = model.intakes[:own], model.intakes[own + 1 :]
    return replace(
        model, intakes=(*before, Intake(root, new_files(root, files, model.edited + before + later)), *later)
    )


class Life(RuleBasedStateMachine):
    def __init__(self, parent, hf):
        super().__init__()
        self.folder, self.hf = Path(tempfile.mkdtemp(dir=parent)), hf
        self.out, self.counter = self.folder / "out", itertools.count(1)
        self.root, self.files = self.folder / "source", {}
        self.model, self.tags = None, {}

    @initialize(format=st.sampled_from(["arrow", "parquet"]), media=st.sampled_from(["embed", "copy"]), kill=KILLS)
    def begin(self, format, media, kill):
        self.options = {"format": format, "media": media, "shard_size": 25_000, "workers": 1}
        self.root.mkdir()
        for name in ("2.tar", "4.tar", "6.tar"):
            self.write_file(name, False)
        self.convert("create", kill, True)

    @rule(name=st.sampled_from([f"{n}.tar" for n in range(8)]), widens=st.booleans())
    def write_file(self, name, widens):
        rows = (next(self.counter), next(self.counter))
        (self.root / name).write_bytes(tar(samples(rows) + ([(f"{rows[1]:05d}.txt", "more")] if widens else [])))
        os.utime(self.root / name, (rows[0], rows[0]))
        self.files[name] = rows

    @precondition(lambda self: len(self.files) > 1)
    @rule(data=st.data())
    def remove_file(self, data):
        name = data.draw(st.sampled_from(sorted(self.files)))
        (self.root / name).unlink()
        del self.files[name]

    @rule()
    def move_source(self):
        self.root = self.root.rename(self.folder / f"source-{next(self.counter)}")

    def change(self, command, wanted, kill, runs_again):
        """A killed command leaves the old version or the new. Then it is run again, or gc tidies up."""
        if kill is None:
            command()
        elif is_killed_at(kill, command):
            rows = self.rows() if self.model else None
            assert rows in (self.model and self.model.rows, wanted.rows)
            has_landed = self.model and self.number() != self.last_number
            if runs_again:
                command()
            else:
                dsio.gc(self.out, older_than=0)
                wanted = wanted if has_landed else self.model
        self.model = wanted

    @rule(mode=st.sampled_from(["create", "create", "append", "append", "overwrite"]), kill=KILLS, again=st.booleans())
    def convert(self, mode, kill, again):
        def command():
            dsio.convert(self.root, self.out, mode=mode, **self.options)

        try:
            wanted = after(self.model, mode, self.root, self.files)
        except Refused as refusal:
            with pytest.raises(dsio.DsioError, match=str(refusal)):
                command()
            return
        old = self.model
        self.change(command, wanted, kill, again)
        if old and (automatic := f"auto-{self.last_number}") in self.stored_tags():
            assert (mode, set(old.rows) <= set(wanted.rows)) == ("create", False) or automatic in self.tags
            self.tags[automatic] = old
        elif old and mode != "overwrite":
            assert set(old.rows) <= set(self.model.rows)

    @precondition(lambda self: len(self.model.rows) > 1)
    @rule(kill=KILLS)
    def save_in_place_without_the_first_row(self, kill):
        train = dsio.load_from_disk(self.out)["train"]
        wanted = Model((), tuple(self.model.rows[1:]), self.model.edited + self.model.intakes)
        data = {"train": train.select(range(1, len(train)))}
        self.change(lambda: dsio.save_to_disk(data, self.out, mode="overwrite", **self.options), wanted, kill, False)

    @rule(name=TAGS)
    def tag_or_untag(self, name):
        dsio.tag(self.out, name, delete=name in self.tags)
        if self.tags.pop(name, None) is None:
            self.tags[name] = self.model

    @precondition(lambda self: self.tags)
    @rule(data=st.data(), kill=KILLS, again=st.booleans())
    def restore(self, data, kill, again):
        name = data.draw(st.sampled_from(sorted(self.tags)))
        self.change(lambda: dsio.restore(self.out, name), self.tags[name], kill, again)

    @rule(kill=KILLS, older_than=st.sampled_from([0, "24h"]))
    def gc(self, kill, older_than):
        self.change(lambda: dsio.gc(self.out, older_than=older_than), self.model, kill, True)

    def rows(self, version=None):
        rows = rows_of(self.out, version=version)
        assert all(row["png"] == png(row["cls"]) for row in rows)
        return [row["cls"] for row in rows]

    def number(self):
        return dsio.versions(self.out)[-1].number

    def stored_tags(self):
        return {tag for version in dsio.versions(self.out) for tag in version.tags}

    @invariant()
    def every_reader_sees_the_model(self):
        rows, self.last_number = self.model.rows, self.number()
        assert self.rows() == rows
        assert {tag: self.rows(tag) for tag in self.stored_tags()} == {tag: it.rows for tag, it in self.tags.items()}
        assert dsio.verify(self.out).problems == []
        if self.options["format"] == "arrow":
            assert list(self.hf.load_from_disk(str(self.out))["train"]["cls"]) == rows
        else:
            globbed = duckdb.sql(f"select cls from '{self.out}/train/*.parquet'").fetchall()
            assert sorted(n for (n,) in globbed) == sorted(rows)
            if rows:  # Hugging Face loads no empty Parquet split
                assert (
                    list(self.hf.load_dataset(str(self.out), cache_dir=str(self.folder / "hf"))["train"]["cls"]) == rows
                )

    def teardown(self):
        shutil.rmtree(self.folder)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.timeout(0)
def test_any_life_of_a_dataset(tmp_path, hf):
    limits = settings(max_examples=settings().max_examples * 2 // 5, stateful_step_count=20)
    run_state_machine_as_test(lambda: Life(tmp_path, hf), settings=limits)
