"""Which copy `--dedupe` keeps, and how much of the dataset an append reads to tell."""

import pytest

import dsio
from dsio.ops.arrange.dedupe import HashStored
from tests.support.build import assert_tidy, snapshot


def save(out, options=None, **splits):
    data = {split: [{"text": text} for text in texts] for split, texts in splits.items()}
    return dsio.save_to_disk(data, out, **{"dedupe": "text", "mode": "append", "engine": "local"} | (options or {}))


def stored(out):
    return {split: "".join(sorted(rows["text"])) for split, rows in dsio.load_from_disk(out).items()}


@pytest.mark.parametrize("options", [{}, {"shuffle": 0}])
@pytest.mark.parametrize(("validation", "test"), [("validation", "test"), ("dev", "test_clean")])
def test_the_copy_in_test_stays_then_that_in_validation_then_the_first(out, options, validation, test):
    save(out, options, **{"train": "abcd", "extra": "abce", validation: "abf", test: "ag"})
    assert stored(out) == {"train": "cd", "extra": "e", validation: "bf", test: "ag"}


def test_a_holdout_from_train_takes_nothing_from_the_given_test_set(out):
    save(out, {"holdout": "validation=50%"}, train="abcdefgh", test="abcd")
    splits = stored(out)
    assert (splits["test"], sorted(splits["train"] + splits["validation"])) == ("abcd", list("efgh"))


def test_an_append_leaks_no_test_row_into_train(out):
    save(out, train="a", test="b")
    save(out, train="bcd", validation="be", test="bd")
    assert stored(out) == {"train": "ac", "test": "bd", "validation": "e"}


@pytest.mark.parametrize("is_compacted", [False, True])
def test_an_append_of_a_test_row_that_train_has_is_refused(out, is_compacted):
    save(out, train="a", test="b")
    save(out, train="c")
    if is_compacted:
        dsio.compact(out)
    before = snapshot(out)
    with pytest.raises(dsio.DsioError, match=r"is new in test, .* has a copy of it already"):
        save(out, test="cd")
    assert snapshot(out) == before


def test_the_way_out_that_this_refusal_names_keeps_test_whole_and_deleted_rows_out(out):
    save(out, train="abc")
    dsio.delete(out, where="text == 'b'")
    save(out, {"dedupe": ""}, test="bcd")
    dsio.load_from_disk(out).save_to_disk(out, mode="overwrite", dedupe="text", engine="local")
    save(out, train="bde")
    assert stored(out) == {"train": "ae", "test": "cd"}


@pytest.fixture
def rows_read(monkeypatch):
    """The number of rows in each stored fragment that an append has hashed."""
    counts, hash_stored = [], HashStored.__call__

    def counting(stage, task, attempt):
        counts.append(task.work[0].rows)
        return hash_stored(stage, task, attempt)

    monkeypatch.setattr(HashStored, "__call__", counting)
    return counts


def test_no_append_reads_rows_whose_hashes_are_on_record(out, rows_read):
    save(out, train="abc")
    for new, edit in [
        ("d", lambda: None),
        ("e", lambda: dsio.compact(out)),
        ("f", lambda: dsio.delete(out, where="text == 'b'")),
        ("g", lambda: dsio.update(out, map=lambda row: {"more": 1})),
        ("h", lambda: dsio.compact(out)),
    ]:
        edit()
        assert save(out, train="abcd" + new).samples["written"] == 1
    assert (stored(out), rows_read) == ({"train": "acdefgh"}, [])


def test_rows_without_hashes_are_read_only_once(out, rows_read):
    save(out, {"dedupe": None}, train="abc")
    save(out, train="ad")
    dsio.compact(out)
    save(out, train="be")
    assert (stored(out), rows_read) == ({"train": "abcde"}, [3])
    dsio.update(out, map=lambda row: {"text": row["text"].upper()})
    save(out, train="Aa")
    save(out, train="Bb")
    assert (stored(out), sum(rows_read)) == ({"train": "ABCDEab"}, 3 + 5)
    dsio.gc(out, older_than=0)
    assert_tidy(out)
