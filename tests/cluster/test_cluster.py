"""A head and two worker nodes, started by the script that users get."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

import dsio
from tests.support.build import DSIO, ROOT, UNIT, classes, numbered_tars, run, wait_until, write

TRACING = """
import os, pathlib, time, ray
from helper import FOLDER

def trace(row):
    pathlib.Path(FOLDER, f"{ray.get_runtime_context().get_node_id()}-{row['cls']}").touch()
    time.sleep(0.3)
    return row
"""


@pytest.fixture(scope="module")
def cluster(s3):
    command = [sys.executable, ROOT / "cluster/local_cluster.py", "--port", "0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | s3.environment, cwd="/"
    ) as script:
        try:
            about = json.loads(next(line for line in script.stdout if line.startswith("{")))
            yield about
            started = psutil.Process(script.pid).children(recursive=True)
        finally:
            script.terminate()
            script.wait(60)
    wait_until(
        lambda: (
            not [process for process in started if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]
        ),
        60,
    )


def test_address_ships_the_users_function_and_credentials(cluster, s3, source, tmp_path):
    write(tmp_path, {"mine.py": "def double(row): return {'cls': 2 * row['cls']}"})
    target = f"{s3.bucket()}/out"
    flags = ["--address", cluster["address"], "--map", "mine:double", "--shard-size", UNIT, "--json"]
    result = run(
        "convert", numbered_tars(source, 4), target, *flags, env=cluster["environment"] | s3.environment, cwd=tmp_path
    )
    assert json.loads(result.stdout)["engine"] == "ray", result.stderr
    assert classes(target, storage_options=s3.options) == list(range(0, 40, 2))


@pytest.mark.parametrize("side", ["source", "output"])
def test_a_path_that_workers_do_not_share_is_refused(cluster, source, out, tmp_path, side):
    numbered_tars(source, 2)
    paths = ["/proc/self/cwd/source", out] if side == "source" else [source, "/proc/self/cwd/out"]  # differs by process
    result = run("convert", *paths, "--address", cluster["address"], env=cluster["environment"], cwd=tmp_path)
    assert (result.returncode, f"does not see the {side}" in result.stderr) == (1, True), result.stderr
    assert not list(tmp_path.rglob("*.arrow"))


def test_submit_returns_the_status_of_a_failed_job(cluster, tmp_path):
    write(tmp_path, {"job.toml": 'source = "nowhere"\nout = "out"'})
    result = run("submit", tmp_path / "job.toml", "--address", cluster["url"], env=cluster["environment"])
    assert (result.returncode, "nowhere does not exist" in result.stdout) == (1, True), result.stderr


def test_a_submitted_job_survives_a_killed_node(cluster, s3, source, tmp_path):
    s3.upload(numbered_tars(source, 12), f"{s3.bucket('my-raw-data')}/shards")
    s3.bucket("my-datasets")
    job = (ROOT / "jobs/tars_to_s3.toml").read_text().replace('"500MB"', str(UNIT)) + 'map = "tracing:trace"\n'
    (traces := tmp_path / "traces").mkdir()
    write(tmp_path, {"job.toml": job, "tracing.py": TRACING, "helper.py": f"FOLDER = {str(traces)!r}"})
    command = [*DSIO, "submit", tmp_path / "job.toml", "--address", cluster["url"]]
    with subprocess.Popen(
        command, env=os.environ | cluster["environment"], stdout=subprocess.PIPE, text=True
    ) as submit:
        try:
            victim = cluster["nodes"][0]
            wait_until(lambda: len(list(traces.glob(f"{victim['id']}-*"))) >= 7)  # in the middle of its second unit
            for process in (raylet := psutil.Process(victim["pid"]), *raylet.children(recursive=True)):
                process.send_signal(signal.SIGKILL)
            log, _ = submit.communicate(timeout=200)
        finally:
            submit.kill()
    assert (submit.returncode, bool(re.search("12 converted.*2 nodes", log))) == (0, True), log
    assert classes("s3://my-datasets/web", storage_options=s3.options) == list(range(60))
    assert dsio.verify("s3://my-datasets/web", storage_options=s3.options).ok


def test_an_address_where_nothing_listens(source, out):
    with pytest.raises(dsio.DsioError, match=r"cannot reach Ray at 127\.0\.0\.1:9"):
        dsio.convert(numbered_tars(source, 1), out, address="127.0.0.1:9")
