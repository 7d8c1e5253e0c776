"""The report says what a job cost on every engine, and Ray's metrics show its progress."""

import os
import re
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest

import dsio
from dsio.runtime.engines import ray_session
from tests.support.build import UNIT, numbered_tars, tar, wait_until, write
from tests.support.clusters import IS_OLD_RAY


@pytest.fixture(scope="module")
def running_ray():
    """Start a Ray with a made-up GPU, which exports its metrics five times a second."""
    import ray

    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_metrics_report_interval_ms", "200")
        patch.setattr(ray, "init", partial(ray.init, num_gpus=1))
        ray_session.connect(stack, None, 2)
        yield ray


def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def two_rows(shard):
    time.sleep(0.1)
    yield from ({"n": 2 * shard + n} for n in range(2))


def busy(row):
    spin(0.15)
    return row | {"pid": os.getpid()}


class Resting(dsio.Step):
    def apply(self, batch):
        time.sleep(0.05 * len(batch))
        return batch


@pytest.mark.parametrize("engine", ["local", "auto", "ray"], ids=["threads", "processes", "ray"])
def test_each_step_is_charged_its_own_time(out, request, engine):
    gpus = {"gpus": 0.5} if engine == "ray" and request.getfixturevalue("running_ray") else {}
    before = sum(os.times()[:4])
    data = dsio.generate(two_rows, shards=range(2))
    report = dsio.save_to_disk(data, out, map=busy, steps=[Resting()], engine=engine, workers=2, **gpus)
    used_here = sum(os.times()[:4]) - before
    assert (os.getpid() in dsio.load_from_disk(out)["pid"]) == (engine == "local")
    steps = report.to_dict()["steps"]
    assert (steps["read"] >= 0.2, steps["map"] >= 0.6, steps["Resting"] >= 0.2, steps["write"] > 0) == (True,) * 4
    assert sum(steps.values()) <= 2 * report.seconds  # no moment is charged twice
    assert report.gpu_seconds == pytest.approx(gpus.get("gpus", 0) * sum(steps.values()), abs=0.01)
    assert report.cpu_seconds >= 0.6
    assert engine == "ray" or report.cpu_seconds <= used_here + 0.05


def test_edits_and_exports_have_costs_and_a_rerun_has_no_steps(source, out, tmp_path):
    dsio.convert(numbered_tars(source, 1, rows=2), out, engine="local")
    assert dsio.convert(source, out).steps == {}
    updated = dsio.update(out, map=busy, reads="cls", engine="local")
    assert (updated.steps.keys(), updated.steps["map"] >= 0.3) == ({"read", "map", "write"}, True)
    assert updated.cpu_seconds >= 0.3
    assert "compacting" in dsio.compact(out, engine="local").steps
    assert "exporting" in dsio.export(out, tmp_path / "export", engine="local").steps


@pytest.mark.skipif(IS_OLD_RAY, reason="Ray 2.52 drops the metrics of its own processes if it requires a token")
def test_prometheus_can_scrape_the_progress(running_ray, source, out, tmp_path):
    def hold(row, opened=tmp_path / "opened"):
        while row["cls"] == 12 and not opened.exists():
            time.sleep(0.05)
        return row

    def scraped():
        (node,) = running_ray.nodes()
        token = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}  # that of the fixture's Ray
        request = urllib.request.Request(f"http://127.0.0.1:{node['MetricsExportPort']}/metrics", headers=token)
        try:
            with urllib.request.urlopen(request) as page:
                lines = re.findall(r"^ray_dsio_(\w+)\{(.*)\} (\S+)$", page.read().decode(), re.MULTILINE)
        except urllib.error.URLError:  # Ray's agent is still starting.
            return {}
        wanted = f'output="{out}"', 'stage="converting"'
        return {name: float(value) for name, labels, value in lines if all(label in labels for label in wanted)}

    write(numbered_tars(source, 4), {"000.tar": tar({"a.json": "{", "b.cls": "0", "b.bin": bytes(UNIT // 2)})})
    expected = {"tasks_done": 3, "tasks_planned": 4, "rejected": 1, "workers": 1}
    with ThreadPoolExecutor() as pool:
        job = pool.submit(dsio.convert, source, out, map=hold, shard_size=UNIT, max_rejected=1)
        try:
            found = wait_until(lambda: expected.items() <= (found := scraped()).items() and found, 30)
            status = wait_until(lambda: (status := dsio.status(out)).done == 3 and status, 60)
        finally:
            (tmp_path / "opened").touch()
    assert (job.result().engine, status.state, status.rejected) == ("ray", "running", 1)
    assert min(found[name] for name in ("progress", "rows", "rows_per_second", "eta_seconds")) > 0
