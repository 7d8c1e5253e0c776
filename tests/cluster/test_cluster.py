"""A head and two worker nodes, started by the script that users get."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil
import pytest

import dsio
from tests.support import s3 as s3_server
from tests.support.build import DSIO, ROOT, UNIT, classes, jpeg, numbered_tars, rows_of, run, tar, wait_until, write
from tests.support.clusters import local_cluster
from tests.support.hub import SIGNATURE, TOKEN, Refusal, listed_rows
from tests.support.proxy import proxied

TRACING = """
import os, pathlib, time, ray
from helper import FOLDER

def trace(row):
    pathlib.Path(FOLDER, f"{ray.get_runtime_context().get_node_id()}-{row['cls']}").touch()
    time.sleep(0.3)
    return row
"""


def kill(node):
    for process in (raylet := psutil.Process(node["pid"]), *raylet.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGKILL)


def test_the_web_job_survives_a_node_that_is_killed_in_the_shuffle(s3, source, tmp_path):
    """First, since it needs a cluster of its own."""
    for t in range(6):
        members = {}
        for n in range(50 * t, 50 * t + 50):
            width = 400 if n % 20 == 7 else 300
            members |= {f"{n}.jpg": jpeg(n % 270, (width, 120)), f"{n}.json": {"width": width, "height": 120}}
        write(source, {f"{t}.tar": tar(members)})
    raw, sets = s3.bucket(), s3.bucket()
    s3.upload(source, f"{raw}/web")
    job = (ROOT / "jobs/web_images.toml").read_text().replace("s3://my-raw-data", raw) + 'shard_size = "500kB"\n'
    write(tmp_path, {f"{name}.toml": job.replace("s3://my-datasets", f"{sets}/{name}") for name in ("ray", "local")})
    gathering, is_killed = [], threading.Event()

    def hold_the_first_shards(request):
        if request.command == "PUT" and "/data-" in request.path and not is_killed.is_set():
            gathering.append(request.path)
            return "slow down"
        return None

    with local_cluster(s3.environment) as cluster, proxied(s3, hold_the_first_shards) as proxy:
        environment = os.environ | cluster["environment"] | s3.environment | {"RAY_ADDRESS": cluster["address"]}
        environment["AWS_ENDPOINT_URL"] = proxy.options["endpoint_url"]
        command = [*DSIO, "run", tmp_path / "ray.toml", "--json"]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as job:
            try:
                wait_until(lambda: len(set(gathering)) >= 2)  # so both nodes are in the middle of a task
                kill(cluster["nodes"][0])
                is_killed.set()
                report = json.loads(job.communicate(timeout=200)[0])
            finally:
                job.kill()
    local = json.loads(run("run", tmp_path / "local.toml", "--json", env=s3.environment).stdout)
    assert (report.get("error"), local.get("error")) == (None, None)
    assert (report["engine"], report["nodes"], local["engine"]) == ("ray", 2, "local")
    counts = {"read": 300, "added": 0, "written": 258, "filtered": 42, "duplicates": 27, "rejected": 0}
    assert report["samples"] == local["samples"] == counts
    for split in ("train", "validation"):
        on_ray, here = (
            rows_of(f"{sets}/{name}/web-images", split, keys=True, storage_options=s3.options)
            for name in ("ray", "local")
        )
        assert on_ray == here != []
    assert dsio.gc(f"{sets}/ray/web-images", older_than=0, dry_run=True, storage_options=s3.options).removed == []


def test_address_ships_the_users_function_and_credentials(cluster, s3, source, tmp_path):
    write(tmp_path, {"mine.py": "def double(row): return {'cls': 2 * row['cls']}"})
    target = f"{s3.bucket()}/out"
    flags = ["--address", cluster["address"], "--map", "mine:double", "--shard-size", UNIT, "--json"]
    result = run(
        "convert", numbered_tars(source, 4), target, *flags, env=cluster["environment"] | s3.environment, cwd=tmp_path
    )
    assert json.loads(result.stdout)["engine"] == "ray", result.stderr
    assert classes(target, storage_options=s3.options) == list(range(0, 40, 2))


def test_job_files_set_a_column_and_push_with_a_token_that_only_the_driver_has(cluster, s3, hub, source, tmp_path):
    def fail_the_first_upload(request):
        if request.kind == "upload" and hub.count("upload") == 1:
            raise Refusal(503)

    dataset, hub.before = f"{s3.bucket()}/set", fail_the_first_upload
    dsio.convert(numbered_tars(source, 1), dataset, storage_options=s3.options)
    for keys in ('command = "update"\nset = { twice = "2 * cls" }', 'command = "push"\nrepo = "ada/set"'):
        write(tmp_path, {"job.toml": f'{keys}\npath = "{dataset}"\naddress = "{cluster["address"]}"\n'})
        result = run("run", tmp_path / "job.toml", "--json", env=cluster["environment"] | s3.environment)
        assert (result.returncode, json.loads(result.stdout).get("engine")) == (0, "ray"), result
        assert not any(secret in result.stdout + result.stderr for secret in (TOKEN, SIGNATURE))
    assert [row["twice"] for row in listed_rows(hub.repos["ada/set"].files())["train"]] == [0, 2, 4, 6, 8]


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


def test_an_address_where_nothing_listens(source, out):
    with pytest.raises(dsio.DsioError, match=r"cannot reach Ray at 127\.0\.0\.1:9"):
        dsio.convert(numbered_tars(source, 1), out, address="127.0.0.1:9")


def test_submit_goes_to_the_address_that_it_is_given(cluster, tmp_path):
    write(tmp_path, {"job.toml": 'source = "nowhere"\nout = "out"'})
    elsewhere = {"RAY_ADDRESS": "http://127.0.0.1:9", "RAY_API_SERVER_ADDRESS": "http://127.0.0.1:9"}
    result = run(
        "submit",
        tmp_path / "job.toml",
        "--address",
        cluster["url"],
        "--no-wait",
        env=cluster["environment"] | elsewhere,
    )
    assert (result.returncode, result.stdout.startswith("raysubmit")) == (0, True), result.stderr


def with_only(cluster, **variables):
    """The environment of a driver that has no other settings for S3."""
    return (
        {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        | cluster["environment"]
        | {"AWS_EC2_METADATA_DISABLED": "true", **{name: str(value) for name, value in variables.items()}}
    )


def test_workers_get_the_drivers_profile_and_certificates(cluster, source, tmp_path):
    with s3_server.running(tmp_path, "only-in-the-profile") as other, proxied(other, tls=tmp_path) as proxy:
        profile = f"[profile work]\naws_access_key_id={s3_server.KEY}\naws_secret_access_key={other.secret}\n"
        write(tmp_path, {"config": f"{profile}endpoint_url={proxy.options['endpoint_url']}\n"})
        environment = with_only(cluster, AWS_PROFILE="work", AWS_CONFIG_FILE="config", AWS_CA_BUNDLE="certificate.pem")
        target = f"{other.bucket()}/out"
        command = [*DSIO, "convert", numbered_tars(source, 2), target, "--address", cluster["address"]]
        subprocess.run(command, env=environment, cwd=tmp_path, check=True)
        assert classes(target, storage_options=other.options) == list(range(10))


def test_workers_get_the_drivers_settings_for_gcs_and_azure(cluster, gcs, azure, source):
    dataset, target = f"{gcs.bucket()}/out", f"{azure.bucket()}/tars"
    dsio.convert(numbered_tars(source, 1), dataset, storage_options=gcs.options)
    environment = with_only(cluster, **gcs.environment, **azure.environment)
    subprocess.run([*DSIO, "export", dataset, target, "--address", cluster["address"]], env=environment, check=True)
    assert len(dsio.load_dataset(target, split="train", source_options=azure.options)) == 5


@pytest.mark.parametrize("own_role_is_allowed", [True, False])
def test_a_workers_own_role_comes_before_a_token_that_expires(cluster, minio, source, own_role_is_allowed):
    def fault(request):
        has_token = "X-Amz-Security-Token" in request.headers
        if own_role_is_allowed:
            return "expired" if has_token and request.command == "PUT" and "/data-" in request.path else None
        return None if has_token else "denied"

    lent = minio.limited_to(
        '{"Version": "2012-10-17", '
        '"Statement": [{"Effect": "Allow", "Action": ["s3:*"], "Resource": ["arn:aws:s3:::*"]}]}'
    )
    target = f"{minio.bucket()}/out"
    with proxied(minio, fault) as proxy:
        environment = with_only(
            cluster,
            AWS_ENDPOINT_URL=proxy.options["endpoint_url"],
            AWS_ACCESS_KEY_ID=lent["key"],
            AWS_SECRET_ACCESS_KEY=lent["secret"],
            AWS_SESSION_TOKEN=lent["token"],
        )
        subprocess.run(
            [*DSIO, "convert", numbered_tars(source, 2), target, "--address", cluster["address"]],
            env=environment,
            check=True,
        )
    assert classes(target, storage_options=minio.options) == list(range(10))
    assert "expired" not in {fault for _, _, fault in proxy.requests}


# Another job takes both CPUs once the first unit has run, and then frees only the node that dsio has not heard from.
SHARING = """
import sys, time, pathlib, threading, ray, dsio
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On

address, first, second, source, out, begun = sys.argv[1:]
ray.init(address, runtime_env={"py_modules": [dsio]})

@ray.remote(num_cpus=1)
class Other:
    def ready(self): pass

def occupy(node):
    other = Other.options(scheduling_strategy=On(node, soft=False)).remote()
    ray.get(other.ready.remote())
    return other

def share():
    while not pathlib.Path(begun).exists():
        time.sleep(0.05)
    others.append(occupy(first))
    time.sleep(6)
    ray.kill(others[0])

def slow(row):
    pathlib.Path(begun).touch()
    time.sleep(0.1)
    return row

others = [occupy(second)]
threading.Thread(target=share, daemon=True).start()
dsio.convert(source, out, map=slow, shard_size=30_000, workers=1)
"""


def test_waiting_units_take_any_node_that_becomes_free(cluster, source, out, tmp_path):
    nodes = [node["id"] for node in cluster["nodes"]]
    command = [
        sys.executable,
        "-c",
        SHARING,
        cluster["address"],
        *nodes,
        numbered_tars(source, 8),
        out,
        tmp_path / "begun",
    ]
    subprocess.run(
        command, env=os.environ | cluster["environment"] | {"DSIO_STALL_SECONDS": "3"}, check=True, timeout=90
    )
    assert classes(out) == list(range(40))


# Every worker takes longer to start than a node may stay silent, as when it has packages to install.
SLOW_START = """
import sys, time, ray, dsio

address, source, out = sys.argv[1:]
ray.init(address, runtime_env={"py_modules": [dsio], "worker_process_setup_hook": lambda: time.sleep(5)})
dsio.convert(source, out, shard_size=30_000)
"""


def test_nodes_whose_workers_start_slowly_are_not_frozen(cluster, source, out):
    command = [sys.executable, "-c", SLOW_START, cluster["address"], numbered_tars(source, 2), out]
    subprocess.run(
        command, env=os.environ | cluster["environment"] | {"DSIO_STALL_SECONDS": "1.5"}, check=True, timeout=90
    )
    assert classes(out) == list(range(10))


def test_units_leave_a_frozen_node(cluster, source, out, tmp_path):
    (traces := tmp_path / "traces").mkdir()
    write(
        tmp_path,
        {"tracing.py": TRACING.replace("from helper import FOLDER", f"FOLDER = {str(traces)!r}").replace("0.3", "0.1")},
    )
    flags = ["--address", cluster["address"], "--map", "tracing:trace", "--shard-size", str(UNIT)]
    environment, victim = os.environ | cluster["environment"] | {"DSIO_STALL_SECONDS": "3"}, cluster["nodes"][0]
    with subprocess.Popen(
        [*DSIO, "convert", numbered_tars(source, 12), out, *flags], env=environment, cwd=tmp_path
    ) as job:
        wait_until(lambda: list(traces.glob(f"{victim['id']}-*")))
        frozen = [raylet := psutil.Process(victim["pid"]), *raylet.children(recursive=True)]
        try:
            for process in frozen:
                process.suspend()
            assert job.wait(60) == 0
        finally:
            job.kill()
            for process in frozen:
                with suppress(psutil.NoSuchProcess):
                    process.resume()
    assert (classes(out), dsio.verify(out).ok) == (list(range(60)), True)


def test_a_submitted_job_survives_a_killed_node(cluster, s3, source, tmp_path):
    """Last, since the cluster is then one node short."""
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
            kill(victim)
            log, _ = submit.communicate(timeout=200)
        finally:
            submit.kill()
    assert (submit.returncode, bool(re.search("12 converted.*2 nodes", log))) == (0, True), log
    assert classes("s3://my-datasets/web", storage_options=s3.options) == list(range(60))
    assert dsio.verify("s3://my-datasets/web", storage_options=s3.options).ok
