"""Starts Ray clusters on this machine, with the script that users get."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from importlib import metadata

import psutil

from tests.support.build import ROOT, wait_until

IS_OLD_RAY = tuple(map(int, metadata.version("ray").split(".")[:2])) < (2, 61)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _with_drivers_node_last(about):
    """Order the nodes so that tests may kill the first. An old Ray attaches drivers to any node of their machine."""
    script = "import sys, ray; ray.init(sys.argv[1]); print(ray.get_runtime_context().get_node_id())"
    command = [sys.executable, "-c", script, about["address"]]
    printed = subprocess.check_output(command, env=os.environ | about["environment"], text=True)
    return about | {"nodes": sorted(about["nodes"], key=lambda node: node["id"] in printed)}


@contextmanager
def local_cluster(environment, *flags, python=sys.executable):
    """Yield what the script prints about its cluster, and check afterwards that it has left no process."""
    # scripts/test-ray-versions gives a Ray without tokens a network of its own.
    allowed = ["--allow-no-token"] if os.environ.get("DSIO_TEST_PRIVATE_NETWORK") else []
    command = [python, ROOT / "cluster/local_cluster.py", "--port", "0", *allowed, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment, cwd="/") as script:
        try:
            about = json.loads(next(line for line in script.stdout if line.startswith("{")))
            yield _with_drivers_node_last(about) if IS_OLD_RAY and about["nodes"] else about
            started = psutil.Process(script.pid).children(recursive=True)
        finally:
            script.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                script.wait(0.02)
            script.terminate()  # A second signal must not interrupt the clean-up.
            script.wait(60)
    wait_until(lambda: not any(map(is_alive, started)), 60)
