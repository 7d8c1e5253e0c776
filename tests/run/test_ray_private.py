import importlib
import inspect
import os
import tempfile
import time
from contextlib import suppress

import psutil
import pytest

import dsio
from dsio.runtime.engines import ray_private
from tests.support.build import DSIO, wait_until, write


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_the_settings_that_keep_an_embedded_ray_private_exist(monkeypatch):
    import ray

    constants = importlib.import_module("ray._private.ray_constants")
    monkeypatch.setattr(constants, "ENABLE_RAY_CLUSTER", True)
    with ray_private.loopback_only():
        assert constants.ENABLE_RAY_CLUSTER is False
    assert constants.ENABLE_RAY_CLUSTER is True
    assert all(f'"{name}"' in inspect.getsource(ray.init) for name in ray_private.temp_folder_setting("/tmp"))


def test_a_ray_for_one_job_starts_no_helpers_and_leaves_nothing(source, out):
    write(source, {f"{number}.png": b"x" for number in range(2)})
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:
        command = [*DSIO, "convert", source, out, "--engine", "ray"]
        job, seen = psutil.Popen(command, env=os.environ | {"TMPDIR": temporary}), {}
        while job.poll() is None:
            with suppress(psutil.Error):
                seen |= {child: " ".join(child.cmdline()) or seen.get(child, "") for child in job.children(True)}
            time.sleep(0.1)
        wait_until(lambda: not any(map(is_alive, seen)), 10)
        assert (job.returncode, os.listdir(temporary), len(dsio.load_from_disk(out)["train"])) == (0, [], 2)
    commands = " ".join(seen.values())
    assert ("raylet" in commands, "monitor.py" in commands, "dashboard.py" in commands) == (True, False, False)


def test_ray_does_not_take_the_home_away_while_a_store_is_listed(s3, source, out, monkeypatch):
    url, homes = s3.upload(write(source, {"a.png": b"x"}), f"{s3.bucket()}/raw"), set()

    def listing(*arguments):
        for _ in range(10):
            homes.add(os.environ["HOME"])
            time.sleep(0.1)
        raise dsio.DsioError("enough")

    monkeypatch.setattr("dsio.sources.file_feed.list_sources", listing)
    monkeypatch.setattr("dsio.runtime.engines.ray_session.connect", lambda *_, **__: pytest.fail("Ray was started"))
    with pytest.raises(dsio.DsioError, match="enough"):
        dsio.convert(url, out, source_options=s3.options, engine="ray")
    assert homes == {os.environ["HOME"]}


def test_a_changed_mode_of_authentication_is_read_again(monkeypatch):
    raylet, modes = importlib.import_module("ray._raylet"), []
    with monkeypatch.context() as patch:
        for mode in ("token", "disabled"):
            patch.setenv("RAY_AUTH_MODE", mode)
            ray_private.reread_auth_settings()
            modes.append(raylet.get_authentication_mode())
    ray_private.reread_auth_settings()
    assert modes[0] != modes[1]


def test_a_job_is_told_by_the_variable_that_ray_sets(monkeypatch):
    assert not ray_private.is_in_job()
    constants = importlib.import_module("ray._private.runtime_env.constants")
    monkeypatch.setenv(constants.RAY_JOB_CONFIG_JSON_ENV_VAR, "{}")
    assert ray_private.is_in_job()


@pytest.mark.usefixtures("running_ray")
def test_the_blocks_of_a_dataset_come_in_order_and_its_settings_stay():
    import ray.data

    dataset = ray.data.range(9, override_num_blocks=3)
    blocks = ray_private.blocks_in_order(dataset)
    assert [ray.get(block)["id"].to_pylist() for block, _ in blocks] == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    assert (ray_private.is_dataset(dataset), dataset.context.execution_options.preserve_order) == (True, False)
