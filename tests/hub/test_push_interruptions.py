"""A push that needs several commits shows readers the old rows or the new ones, whatever interrupts it."""

import copy
import io
import itertools
import sys
import threading
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import set_client_factory
from huggingface_hub.utils import _http

import dsio
from tests.support.hub import Drop, Refusal, listed_rows
from tests.support.interrupt import Killed

REPO = "ada/set"
OLD, NEW = [0, 1], [3, 4, 5]


@pytest.fixture(autouse=True)
def small_commits(hub, monkeypatch, pauses):
    hub.files_per_commit, hub.page_size = 4, 8
    monkeypatch.setattr("dsio.ops.push.publisher.FILES_PER_COMMIT", 2)


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """Two datasets with a shard for each row."""
    paths = [tmp_path_factory.mktemp(name) for name in ("old", "new")]
    for path, values in zip(paths, (OLD, NEW), strict=True):
        dsio.save_to_disk(dsio.generate(lambda n: [{"n": n}], values), path, engine="local")
    return paths


def push(path, **options):
    return dsio.push(path, REPO, engine="local", workers=1, **options)


def assert_switched_once(repo, old, new):
    """Assert that each commit shows all old rows or all new ones, and that no file is left over.

    A reader that globs the folder must get the same rows as one that follows the card, or fail.
    """
    seen = []
    for commit in repo.commits:
        files = repo.files(commit)
        assert "README.md" in files or not any(name.endswith(".parquet") for name in files)
        seen.append([row["n"] for row in listed_rows(files).get("train", [])])
        with suppress(pa.ArrowInvalid):
            globbed = [pq.ParquetFile(io.BytesIO(data)) for name, data in files.items() if name.endswith(".parquet")]
            assert sorted(n for file in globbed for n in file.read()["n"].to_pylist()) == seen[-1]
    assert [rows for rows, _ in itertools.groupby(seen) if rows] == [rows for rows in (old, new) if rows]
    assert sum(name.endswith(".parquet") for name in repo.files()) == len(new)


def is_killed_at_request(last, command):
    """Let no request from this one on leave the process. Return False if the command ended before."""
    from huggingface_hub import get_session

    counter, hooks = itertools.count(), get_session().event_hooks["request"]

    def die(request):
        if next(counter) >= last:
            raise Killed

    earlier_threads = set(threading.enumerate())
    hooks.append(die)
    try:
        command()
    except Killed:
        for thread in set(threading.enumerate()) - earlier_threads:
            if "process_request" not in thread.name:  # Those are the Hub's.
                thread.join(timeout=5)
        return True
    finally:
        hooks.remove(die)
    return False


@pytest.mark.parametrize("old", [[], OLD], ids=["first push in one commit", "replacement in several"])
def test_a_push_that_is_killed_at_any_request_resumes(hub, datasets, old, monkeypatch):
    if old:
        push(datasets[0])
    else:
        hub.files_per_commit = 5
        monkeypatch.setattr("dsio.ops.push.publisher.FILES_PER_COMMIT", 3)
    start = hub.repos
    for moment in itertools.count():
        hub.repos = copy.deepcopy(start)
        hub.requests.clear()
        if not is_killed_at_request(moment, partial(push, datasets[1])):
            break
        committed = set(hub.repos[REPO].files()) if hub.repos else set()
        resumed = push(datasets[1])
        assert_switched_once(hub.repos[REPO], old, NEW)
        assert hub.count("upload") == len(NEW) + bool(old)  # Several commits need a marker.
        assert committed.isdisjoint(resumed.push["uploaded"])
    assert moment > 15 and (hub.count("commit") > 1) == bool(old)


@pytest.mark.parametrize("failure", [Refusal(504, "Gateway Timeout"), Drop()], ids=["504", "dropped"])
def test_a_commit_that_lands_without_an_answer_is_not_made_twice(hub, datasets, failure):
    def lose_the_answer(request):
        if request.kind == "commit":
            raise failure

    push(datasets[0])
    hub.after = lose_the_answer
    hub.requests.clear()
    assert push(datasets[1]).push["commits"] == hub.count("commit")
    repo = hub.repos[REPO]
    assert_switched_once(repo, OLD, NEW)
    assert all(repo.files(first) != repo.files(second) for first, second in itertools.pairwise(repo.commits))


def test_a_split_of_many_files_has_them_all_in_subfolders(hub, datasets, monkeypatch):
    monkeypatch.setattr("dsio.ops.export.hub.planning.FILES_PER_FOLDER", 2)
    hub.files_per_folder = 3
    push(datasets[0])
    folders = {name.rpartition("/")[0] for name in push(datasets[1]).push["uploaded"]}
    assert folders == {"data/train/000", "data/train/001"}
    assert_switched_once(hub.repos[REPO], OLD, NEW)


def test_a_stalled_commit_and_a_gateways_error_page_are_tried_again(hub, datasets, monkeypatch):
    stalled, is_over, answer = [], threading.Event(), hub.answer

    def stall_the_first_commit(request, body):
        if request.kind == "commit" and not stalled:
            stalled.append(request)
            monkeypatch.setattr("dsio.storage.backends.hub.library_settings._SILENT_SECONDS", 60)
            is_over.wait(60)
            raise Refusal(400)
        return answer(request, body)

    def fail_the_second_validation(request):
        if request.kind == "validate" and hub.count("validate") == 3:  # The next request is the first commit.
            monkeypatch.setattr("dsio.storage.backends.hub.library_settings._SILENT_SECONDS", 0.2)
        if request.kind == "validate" and hub.count("validate") == 2:
            raise Refusal(504)

    hub.answer, hub.before = stall_the_first_commit, fail_the_second_validation
    try:
        push(datasets[1])
    finally:
        is_over.set()
    assert stalled[0].status == 0
    assert_switched_once(hub.repos[REPO], [], NEW)


def test_the_librarys_own_retries_have_the_timeout_on_a_new_session(hub, datasets, monkeypatch):
    """A hook sees the timeout of each upload. The first one is refused a connection, so the library starts afresh."""
    timeouts, make_session = [], _http.default_client_factory

    def users_factory():
        session = make_session()
        session.event_hooks["request"].append(refuse_once)
        session.event_hooks["response"].append(note_timeout)
        return session

    def refuse_once(request):
        if request.method == "PUT" and not timeouts:
            timeouts.append("refused")
            raise sys.modules[type(request).__module__.partition(".")[0]].ConnectError("refused")  # httpx or httpx2

    def note_timeout(response):
        if response.request.method == "PUT":
            timeouts.append(response.request.extensions["timeout"]["read"])

    monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=lambda seconds: None))
    set_client_factory(users_factory)
    try:
        dsio.push(datasets[0], REPO, workers=1)
    finally:
        set_client_factory(make_session)
    assert timeouts == ["refused", 120, 120]


@pytest.mark.parametrize("config", ["default", "other"])
def test_another_push_is_noticed(hub, datasets, config):
    push(datasets[0], config=config)
    theirs = hub.repos[REPO].files()
    repo = hub.add(REPO, private=True)

    def commit_theirs_first(request):
        if request.kind == "commit":
            hub.before = None
            repo.commit(theirs)

    hub.before = commit_theirs_first
    if config == "default":
        with pytest.raises(dsio.DsioError, match="someone else changed the config 'default'"):
            push(datasets[1])
        assert repo.files() == theirs
    else:
        push(datasets[1])
        assert [row["n"] for row in listed_rows(repo.files())["train"]] == NEW
    assert [row["n"] for row in listed_rows(repo.files(), config)["train"]] == OLD


def test_the_leftovers_of_a_killed_push_of_other_rows_are_deleted(hub, datasets):
    def refuse_the_third_commit(request):
        if request.kind == "commit" and hub.count("commit") > 2:
            raise Refusal(400)

    hub.before = refuse_the_third_commit
    with pytest.raises(dsio.DsioError, match="cannot commit"):
        push(datasets[1])
    hub.before = None
    assert len(push(datasets[0]).push["deleted"]) == 2
    assert_switched_once(hub.repos[REPO], [], OLD)
