"""Rows that a delete has taken down are published only if the user names a version that has them."""

import shutil
from functools import partial

import pytest

import dsio
from tests.hub.test_push import REPO, numbers, save
from tests.support.hub import Refusal


@pytest.mark.parametrize("is_tagged", [False, True])
def test_a_dataset_that_was_loaded_before_a_delete_is_refused(hub, out, is_tagged):
    save(out, range(3))
    if is_tagged:
        dsio.tag(out, "before")
    data, chosen = dsio.load_from_disk(out), dsio.load_from_disk(out, version=1).cast_column("n", "int32")
    assert data["n"] == chosen["n"] == [0, 1, 2]  # The rows stay in memory after their shard is gone.
    dsio.delete(out, where="n == 1")
    joined = dsio.concatenate_datasets([dsio.load_from_disk(out), data, chosen])
    for view in (data, data.select([2, 1]), data.cast_column("n", "int32"), data.train_test_split(1), joined):
        with pytest.raises(dsio.DsioError, match=r"from version 1 .* a later delete .* load the dataset again"):
            view.push_to_hub(REPO)
    assert hub.requests == []
    if is_tagged:
        assert "a later delete removed" in chosen.push_to_hub(REPO).warnings[0]
        assert numbers(hub) == [0, 1, 2]
    else:
        with pytest.raises(dsio.DsioError, match="no longer available"):
            chosen.push_to_hub(REPO)


def test_a_delete_during_a_push_stops_it_before_it_commits(hub, out):
    def delete_a_row(request):
        if request.kind == "upload":
            dsio.delete(out, where="n == 1")

    hub.after = delete_a_row
    with pytest.raises(dsio.DsioError, match="a later delete"):
        dsio.push(save(out, range(3)), REPO)
    assert hub.count("commit") == 0


def test_rows_that_a_restore_brought_back_need_the_version_once(hub, out, tmp_path):
    dsio.tag(save(out, range(3)), "before")
    dsio.delete(out, where="n == 1")
    dsio.tag(out, "after")
    dsio.restore(out, "before")
    dsio.restore(out, "after")  # This takes the row out again.
    dsio.push(out, REPO)
    dsio.restore(out, "before")
    save(out, [3], mode="append")
    export = partial(dsio.export, out, tmp_path / "export", format="hub", overwrite=True)
    for publish in (partial(dsio.push, out, REPO), partial(dsio.push, out, "ada/new"), export):
        with pytest.raises(dsio.DsioError, match=r"the restore that made version 5 .* give --version 6"):
            publish()
    assert (numbers(hub), list(hub.repos), (tmp_path / "export").exists()) == ([0, 2], [REPO], False)
    dsio.push(out, REPO, version=6)
    export(version=6)
    dsio.push(save(out, [4], mode="append"), REPO)
    assert (numbers(hub), export().splits["train"]["rows"]) == ([0, 1, 2, 3, 4], 5)


def test_an_overwrite_ends_what_a_restore_brought_back_unless_it_saves_those_rows(hub, out):
    dsio.tag(save(out, range(3)), "before")
    dsio.delete(out, where="n == 1")
    dsio.restore(out, "before")
    dsio.load_from_disk(out).select([1, 2]).save_to_disk(out, mode="overwrite")
    with pytest.raises(dsio.DsioError, match="the restore that made version 3"):
        dsio.push(out, REPO)
    dsio.push(save(out, [7], mode="overwrite", discard_edits=True), REPO)
    assert numbers(hub) == [7]


def test_the_history_is_mentioned_for_the_split_that_lost_rows_although_another_was_pushed_first(hub, out):
    dsio.save_to_disk({"train": [{"n": 0}, {"n": 1}], "test": [{"n": 2}]}, out)
    dsio.push(out, REPO)
    dsio.delete(out, where="n == 1")
    save(out, [3, 4], mode="append", split="train")
    assert dsio.push(out, REPO, split="test").warnings == []
    assert "--squash-history" in dsio.push(out, REPO, split="train").warnings[0]


def test_a_takedown_outlasts_a_failed_squash_and_a_copy_that_lacks_it(hub, out, tmp_path):
    def refuse_to_squash(request):
        if request.kind == "squash":
            raise Refusal(400)

    copy = shutil.copytree(save(out, range(20)), tmp_path / "copy")
    dsio.push(out, REPO)
    dsio.delete(out, where="n == 1")
    hub.before = refuse_to_squash
    with pytest.raises(dsio.DsioError, match="cannot squash"):
        dsio.push(out, REPO, squash_history=True)
    assert "--squash-history" in dsio.push(out, REPO).notes[0]
    save(copy, [20], mode="append")  # It now has as many versions as the dataset.
    for push in (partial(dsio.push, copy), dsio.load_from_disk(copy).push_to_hub):
        with pytest.raises(dsio.DsioError, match="lacks the delete that made version 2"):
            push(REPO)


def test_a_dataset_that_was_loaded_before_the_last_push_does_not_undo_it(hub, out):
    data = dsio.load_from_disk(save(out, [0]))
    dsio.push(save(out, [1], mode="append"), REPO)
    with pytest.raises(dsio.DsioError, match=r"has version 2 .* from version 1.* version=1"):
        data.push_to_hub(REPO)
    assert numbers(hub) == [0, 1]
