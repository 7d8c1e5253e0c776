"""A push makes a repository that Hugging Face reads, sends only what has changed, and respects what others wrote."""

import json
import logging
import shutil
import time
import traceback

import pytest
from typer.testing import CliRunner

import dsio
from dsio.cli.main import app
from tests.support.build import UNIT, jsonl, numbered_tars, png, snapshot, write
from tests.support.hub import READ_TOKEN, SIGNATURE, TOKEN, Drop, Refusal, front_matter, listed_rows

REPO = "ada/set"


def numbers(hub, config="default", split="train"):
    return [row["n"] for row in listed_rows(hub.repos[REPO].files(), config)[split]]


def save(path, values, **options):
    dsio.save_to_disk([{"n": n} for n in values], path, **options)
    return path


def data_files(hub):
    return sorted(name for name in hub.repos[REPO].files() if name.endswith(".parquet"))


def test_hugging_face_reads_what_arrived_also_streaming(hf, hub, source, out):
    files = {f"{split}/{label}/{n}.png": png(n) for split in ("train", "test") for label in "ab" for n in range(3)}
    dsio.convert(write(source, files), out)
    before = snapshot(out)
    report = dsio.push(out, REPO)
    assert (report.output, report.push["commits"], hub.repos[REPO].private) == (f"{hub.url}/datasets/{REPO}", 1, True)
    assert snapshot(out) == before
    dsio.convert(
        write(source.with_name("more"), {"train/c/0.png": png(9), "train/a/9.png": png(8)}), out, mode="append"
    )
    assert dsio.push(out, REPO).units == {"total": 3, "converted": 1, "reused": 2}  # A new class changes no old file.
    for streaming in (False, True):
        data = hf.load_dataset(REPO, streaming=streaming)
        assert (set(data), data["train"].features["label"].names) == ({"train", "test"}, ["a", "b", "c"])
        rows = [(row["label"], row["image"].size) for row in data["train"]]
        assert rows == [(label, (8, 8)) for label in (0, 0, 0, 1, 1, 1, 0, 2)]
    assert hub.count("unknown") == 0
    assert not any(TOKEN.encode() in data for data in hub.repos[REPO].files().values())


def test_appending_a_hundredth_sends_at_most_three_from_any_copy(hub, source, out, tmp_path):
    dsio.convert(numbered_tars(source, 2, rows=50, side=48), out)
    dsio.push(out, REPO)
    whole = hub.bytes_received
    hub.requests.clear()
    assert (dsio.push(out, REPO).push["commits"], hub.bytes_received) == (0, 0)
    copy = shutil.copytree(out, tmp_path / "copy")
    dsio.convert(numbered_tars(tmp_path / "more", 1, rows=1, first=100, side=48), copy, mode="append")
    for shard in out.rglob("*.arrow"):  # The unchanged shards are not even read.
        (copy / shard.relative_to(out)).write_bytes(b"\0" * shard.stat().st_size)
    dsio.push(copy, REPO)
    assert hub.bytes_received <= 0.03 * whole
    assert [row["cls"] for row in listed_rows(hub.repos[REPO].files())["train"]] == list(range(101))
    with pytest.raises(dsio.DsioError, match=r"has version 2 of this dataset.*give --version 1"):
        dsio.push(out, REPO)
    assert dsio.push(out, REPO, version=1).push["uploaded"] == {}
    assert len(listed_rows(hub.repos[REPO].files())["train"]) == 100


def test_an_edit_replaces_only_its_files_and_a_takedown_can_leave_the_history(hub, source, out, tmp_path):
    dsio.convert(numbered_tars(source, 4), out, shard_size=UNIT)
    dsio.push(out, REPO)
    repo, old = hub.repos[REPO], data_files(hub)
    dsio.update(out, table=write(tmp_path, {"t.csv": "__key__,cls\n00001,99\n"}) / "t.csv", on="__key__")
    report = dsio.push(out, REPO)
    assert (report.push["deleted"], len(report.push["uploaded"]), report.warnings + report.notes) == (old[:1], 1, [])
    dsio.tag(out, "before")
    dsio.delete(out, where="cls == 12")
    report = dsio.push(out, REPO)
    assert (report.push["deleted"], len(report.push["uploaded"])) == (old[2:3], 1)
    assert "history" in report.warnings[0] and "--squash-history" in report.warnings[0]
    assert "--squash-history" in dsio.push(out, REPO).notes[0]
    assert any(png(12) in blob.data for blob in repo.stored.values())
    dsio.push(out, REPO, squash_history=True)
    assert (len(repo.commits), any(png(12) in blob.data for blob in repo.stored.values())) == (1, False)
    assert dsio.push(out, REPO).notes == []
    assert [row["cls"] for row in listed_rows(repo.files())["train"]] == [0, 99, *range(2, 12), *range(13, 20)]
    assert "a later delete removed" in dsio.push(out, REPO, version="before", dry_run=True).warnings[0]
    dsio.delete(out, where="cls >= 0", max_removed="100%")
    dsio.push(out, REPO)
    assert (data_files(hub), listed_rows(repo.files())) == ([], {})


def test_a_delete_among_references_leaves_most_files_of_their_shard_alone(hub, source, out):
    table = jsonl({"file_name": f"{n}.png", "n": n} for n in range(100))
    write(source, {f"{n}.png": png(n, 24) for n in range(100)} | {"metadata.jsonl": table})
    dsio.convert(source, out, media="copy")  # With absolute paths, the rows' sizes would depend on the test's folder.
    first = dsio.push(out, REPO, shard_size=25_000)
    dsio.delete(out, where="n == 3")
    second = dsio.push(out, REPO, shard_size=25_000)
    assert first.units["total"] >= 8 and second.units["converted"] <= 2
    assert numbers(hub) == [n for n in range(100) if n != 3]


def test_a_dry_run_lists_the_files_and_changes_nothing(hub, out):
    planned = dsio.push(save(out, [1]), REPO, dry_run=True, public=True)
    assert (hub.repos, planned.push["private"]) == ({}, False)
    assert dsio.push(out, REPO, public=True).push["uploaded"].keys() == planned.push["uploaded"].keys()
    old, head = data_files(hub), hub.repos[REPO].refs["main"]
    result = CliRunner().invoke(app, ["push", str(save(out, [2], mode="overwrite")), REPO, "--dry-run"])
    assert f"  delete {old[0]}" in result.stdout and "  upload data/train/" in result.stdout, result.output
    assert (hub.repos[REPO].refs["main"], hub.repos[REPO].private) == (head, False)


def test_a_public_repository_gets_a_config_only_with_the_flag_and_a_private_one_stays_private(hub, out):
    repo = hub.add(REPO, private=False)
    save(out, [1])
    for dry_run in (True, False):
        with pytest.raises(dsio.DsioError, match=r"is public.*give --public"):
            dsio.push(out, REPO, dry_run=dry_run)
    assert (len(repo.commits), repo.stored) == (1, {})
    dsio.push(out, REPO, public=True)
    assert (dsio.push(save(out, [2], mode="append"), REPO).warnings, numbers(hub)) == ([], [1, 2])
    repo.private = True
    assert "stays private" in dsio.push(out, REPO, public=True).warnings[0] and repo.private


def test_an_appended_secret_is_refused_before_anything_is_uploaded(hub, out):
    dsio.save_to_disk([{"url": "https://host/a"}], out)
    dsio.push(out, REPO)
    dsio.save_to_disk([{"url": "https://host/b?sig=hush"}], out, mode="append")
    with pytest.raises(dsio.DsioError, match=r"signed URL in row 1 of train.*--publish-as-is url"):
        dsio.push(out, REPO)
    assert hub.count("upload") == 1
    result = CliRunner().invoke(app, ["push", str(out), REPO, "--publish-as-is", "url"])
    assert (result.exit_code, hub.count("upload")) == (0, 2), result.output


def test_configs_splits_and_views_share_a_repository(hf, hub, out):
    dsio.push(save(out, range(6)), REPO)
    data = dsio.load_from_disk(out)
    data.filter("n > 3").push_to_hub(REPO, split="test")
    data.select([5, 0]).push_to_hub(REPO, config="picked")
    in_memory = dsio.DatasetDict(dev=dsio.Dataset.from_dict({"image": [{"bytes": png(1)}]}, {"image": "image"}))
    assert [in_memory.push_to_hub(REPO, config="pictures").units["converted"] for _ in range(2)] == [1, 0]
    assert (numbers(hub), numbers(hub, split="test"), numbers(hub, "picked")) == (list(range(6)), [4, 5], [5, 0])
    assert hf.load_dataset(REPO, "pictures")["dev"][0]["image"].size == (8, 8)
    with pytest.raises(dsio.DsioError, match=r"the split 'train' .* has other columns"):
        in_memory["dev"].push_to_hub(REPO, split="dev")
    dsio.push(out, REPO)  # A whole dataset replaces all splits of its config.
    assert (list(listed_rows(hub.repos[REPO].files())), len(data_files(hub))) == (["train"], 3)


def test_a_renamed_class_replaces_the_files_that_have_it(hub):
    def push(names):
        return dsio.Dataset.from_dict({"label": [0]}, {"label": dsio.ClassLabel(names)}).push_to_hub(REPO)

    assert [push(names).units["converted"] for names in (["a"], ["a", "b"], ["b", "a"])] == [1, 0, 1]


def test_edits_to_either_card_are_kept(hub, out):
    own = {"LICENSE": "Free.", "assets/logo.png": png(1), ".gitignore": "*.parquet"}
    repo = hub.add(REPO, own | {"README.md": "---\nlicense: mit\n---\n"}, private=True)
    write(save(out, [1]), {"README.md": "---\ntags: [a]\n---\nFirst text.\n"})
    dsio.push(out, REPO)
    write(out, {"README.md": "---\ntags: [b]\n---\nSecond text.\n"})
    assert dsio.push(out, REPO).warnings == []
    card = repo.files()["README.md"].decode()
    assert ("Second text." in card, "First" in card, front_matter(repo.files())["tags"]) == (True, False, ["b"])

    def edit_during_the_push(request):
        if request.kind == "upload":
            repo.commit({"README.md": card.replace("Second", "The website's").replace("mit", "other"), "a.csv": "a\n1"})

    hub.before = edit_during_the_push
    write(save(out, [2], mode="append"), {"README.md": "Third text.\n"})
    assert "differ in its text" in dsio.push(out, REPO).warnings[0]
    files = repo.files()
    assert (b"The website's text." in files["README.md"], front_matter(files)["license"]) == (True, "other")
    assert (numbers(hub), files.keys() >= {*own, "a.csv"}) == ([1, 2], True)


def card_with(configs):
    return f"---\nconfigs: {json.dumps(configs)}\n---\n"


@pytest.mark.parametrize(
    "card, words",
    [
        ("", "has data that dsio did not write: data/train-0.parquet"),
        (card_with([{"config_name": "default", "data_files": "data/train-*"}]), "config 'default' .* did not write"),
        (card_with([{"config_name": "theirs", "data_dir": "data"}]), "would also become a part of the config 'theirs'"),
        (card_with([{"config_name": "x", "data_files": "data/*-0.parquet", "default": True}]), "default config 'x'"),
        ("---\na: [\n---\n", "README.md .* cannot be read"),
    ],
    ids=["no configs", "same config", "covering config", "other default", "broken card"],
)
def test_the_data_of_others_is_neither_replaced_nor_altered(hub, out, card, words):
    repo = hub.add(REPO, {"README.md": card, "data/train-0.parquet": b"theirs"}, private=True)
    before = repo.refs["main"]
    for dry_run in (True, False):
        with pytest.raises(dsio.DsioError, match=words):
            dsio.push(save(out, [1], mode="overwrite"), REPO, dry_run=dry_run)
    assert (repo.refs["main"], hub.count("upload")) == (before, 0)
    if "config_name" in card:
        dsio.push(out, REPO, config="ours")
        assert (numbers(hub, "ours"), repo.files()["data/train-0.parquet"]) == ([1], b"theirs")


def test_a_file_that_was_deleted_on_the_hub_comes_back_and_a_replaced_one_is_refused(hub, out):
    dsio.push(save(out, [1]), REPO)
    repo, (name,) = hub.repos[REPO], data_files(hub)
    repo.commit({name: None})
    dsio.push(out, REPO)
    assert numbers(hub) == [1]
    repo.commit({name: b"corrected"})
    with pytest.raises(dsio.DsioError, match=f"changed there: {name}"):
        dsio.push(save(out, [2], mode="overwrite"), REPO)


def test_an_uploaded_export_is_recognized(hub, out, tmp_path):
    from huggingface_hub import upload_folder

    dsio.export(save(out, [1]), tmp_path / "export", format="hub")
    hub.add(REPO, private=True)
    upload_folder(repo_id=REPO, folder_path=tmp_path / "export", repo_type="dataset")
    assert dsio.push(save(out, [2], mode="append"), REPO).units == {"total": 2, "converted": 1, "reused": 1}


def test_opening_what_was_published_as_a_dataset_says_how_to_read_it(hub, out, tmp_path):
    dsio.push(save(out, [1]), REPO)
    dsio.export(out, tmp_path / "export", format="hub")
    for place in (f"hf://datasets/{REPO}", tmp_path / "export"):
        with pytest.raises(dsio.DsioError, match=r"use dsio convert .* OUT, or dsio.load_dataset"):
            dsio.load_from_disk(place)
        assert dsio.load_dataset(place, split="train")["n"] == [1]


def test_rate_limits_are_waited_out_for_as_long_as_the_hub_asks(hub, out, monkeypatch):
    slept, limited = [], set()

    def limit_each_kind_once(request):
        if request.kind not in limited:
            limited.add(request.kind)
            headers = {"RateLimit": '"api";r=0;t=1800'} if request.kind == "commit" else {"Retry-After": "1800"}
            raise Refusal(429, "slow down", headers=headers)

    hub.before = limit_each_kind_once
    monkeypatch.setattr(time, "sleep", slept.append)
    dsio.push(save(out, [1]), REPO)
    assert (numbers(hub), sum(seconds >= 1800 for seconds in slept)) == ([1], len(limited))
    assert limited >= {"info", "create", "tree", "preupload", "batch", "upload", "validate", "commit"}


def test_failures_name_their_cause_and_no_secret(hub, out, monkeypatch):
    def refuse_uploads(request):
        if request.kind == "upload":
            raise Refusal(400, f"bad {hub.storage_url}/x?X-Amz-Signature={SIGNATURE} {TOKEN}")

    def failure(repo=REPO, **options):
        with pytest.raises(dsio.DsioError) as caught:
            dsio.push(out, repo, **options)
        assert not any(secret in str(caught.value) for secret in (TOKEN, READ_TOKEN, SIGNATURE))
        return str(caught.value)

    save(out, [1])
    assert "USER/NAME" in failure("set")
    assert "--config takes" in failure(config="../x")
    assert "public=True" in failure(private=False)
    assert "True or False" in failure(public="false")
    assert "Invalid credentials" in failure(token="wrong")
    assert "may write" in failure(token=READ_TOKEN)
    with monkeypatch.context() as patch:
        patch.setattr("dsio.ops.push.repository.MAX_FILES", 2)
        assert "dsio compact" in failure()
        patch.delenv("HF_TOKEN")
        assert "hf auth login" in failure()
    hub.card_bytes, limit = 100, hub.card_bytes
    assert "the Hub refuses a card of" in failure()
    hub.card_bytes = limit
    assert hub.repos == {}
    hub.before = refuse_uploads
    assert "cannot upload data/train/" in failure()
    hub.before = None
    write(out, {"README.md": "---\nlicense: mine\n---\n"})
    assert '"license" must be one of' in failure()
    assert hub.repos[REPO].stored == {}


def test_failed_uploads_are_repeated_and_their_links_reach_no_log_and_no_error(hub, out, caplog, monkeypatch):
    def of_s3(status, code):
        return Refusal(status, body=f"<Code>{code}</Code><SignatureProvided>{SIGNATURE}</SignatureProvided>".encode())

    def fail(request):
        if request.kind == "upload" and failures:
            raise failures.pop(0)

    failures = [Refusal(503, TOKEN), Drop(), of_s3(403, "AccessDenied"), of_s3(400, "ExpiredToken"), of_s3(400, "Odd")]
    hub.before = fail
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "huggingface_hub")
    with pytest.raises(dsio.DsioError, match="localhost, which stores its files, answers HTTP 400 Odd") as caught:
        dsio.push(save(out, [1]), REPO)
    shown = caplog.text + "".join(traceback.format_exception(caught.value))
    assert ("503 thrown while requesting PUT" in shown, SIGNATURE in shown, TOKEN in shown) == (True, False, False)
