"""Each page's `bash` blocks run as one script and its `python` blocks as another, on the sample and on S3."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import dsio
from dsio import plugins
from dsio.options import OPTIONS
from scripts import reference
from tests.support.build import ROOT, run, write
from tests.support.published import ramp

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs") / "sample"
    subprocess.run([sys.executable, ROOT / "scripts/sample.py", folder], check=True)
    return folder


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "(?:bash|python)")], ids=lambda page: page.name
)
def test_the_examples_run(page, sample, tmp_path, s3):
    shutil.copytree(sample, tmp_path / "sample")
    bucket = s3.bucket()
    shell = blocks(page, "bash")
    code = blocks(page, "python")
    environment = os.environ | s3.environment | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for command, script in ((["bash", "-euc"], shell), ([sys.executable, "-c"], code)):
        text = "\n".join(script).replace("s3://my-datasets", bucket)
        result = subprocess.run([*command, text], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr


def test_the_ready_jobs_run(sample, tmp_path):
    shutil.copytree(sample, tmp_path / "sample")
    shutil.copytree(ROOT / "jobs", tmp_path / "jobs")
    assert run("run", tmp_path / "jobs/folder_to_parquet.toml").returncode == 0
    assert dsio.load_from_disk(tmp_path / "sample/out/photos-parquet").num_rows == {"train": 30, "test": 12}
    subprocess.run([sys.executable, tmp_path / "jobs/generated_save.py", tmp_path / "made", "2"], check=True)
    assert dsio.load_from_disk(tmp_path / "made")["id"] == list(range(2000))


def test_the_speech_job_runs(s3, source):
    files = {}
    for speaker in range(40):
        lengths = {f"{speaker}-1-{n}": seconds for n, seconds in enumerate([1, 1, 21 if speaker == 3 else 1])}
        files |= {f"{speaker}/1/{name}.flac": ramp(seconds, "FLAC") for name, seconds in lengths.items()}
        files[f"{speaker}/1/{speaker}-1.trans.txt"] = "".join(f"{name} WORDS\n" for name in lengths)
    raw, sets = s3.bucket(), s3.bucket()
    s3.upload(write(source / "data", files), f"{raw}/LibriSpeech/train-clean-100")
    job = (ROOT / "jobs/speech.toml").read_text().replace("s3://my-raw-data", raw).replace("s3://my-datasets", sets)
    result = run("run", write(source, {"job.toml": job}) / "job.toml", env=s3.environment)
    assert result.returncode == 0, result.stderr
    data = dsio.load_from_disk(f"{sets}/speech", storage_options=s3.options)
    assert sum(data.num_rows.values()) == 119
    assert set(data["validation"]["speaker_id"]).isdisjoint(data["train"]["speaker_id"])
    assert {(it["sampling_rate"], it["array"].shape) for it in data["validation"]["audio"]} == {(16000, (16000,))}


def test_links_lead_somewhere():
    links = [page.parent / target for page in PAGES for target in re.findall(r"\]\(([^)#]+)", page.read_text())]
    assert [link for link in links if not link.exists()] == []


def test_the_files_that_the_manual_and_the_source_name_exist():
    in_manual = r"`((?:cluster|dsio|jobs|scripts|tests)/[\w./-]*)`"
    named = {name for page in PAGES for name in re.findall(in_manual, page.read_text())}
    named |= {name for file in ROOT.glob("dsio/**/*.py") for name in re.findall(r"docs/\w+\.md", file.read_text())}
    assert [name for name in sorted(named) if not (ROOT / name).exists()] == []


def test_the_command_reference_is_current_and_lists_every_option():
    text = reference.PAGE.read_text()
    assert text == reference.page(), "run `python -m scripts.reference`"
    assert [name for name in OPTIONS if f"`{name}" not in text] == []


def test_the_api_reference_lists_every_public_name():
    listed = re.findall(r"^::: dsio\.(\S+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert {"plugins", "torch.IterableDataset"} <= set(listed)
    assert set(dsio.__all__) - {*listed, *plugins.__all__} == {"__version__"}
