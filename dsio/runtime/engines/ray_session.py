"""Joins the user's Ray cluster, or starts an embedded Ray that talks to nothing but this machine."""

import atexit
import logging
import os
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from dsio.errors import ClusterError
from dsio.runtime.engines import ray_private
from dsio.storage import urls

PACKAGE = Path(__file__).parents[2]
REAL_HOME = "DSIO_REAL_HOME"  # set only in the workers of a Ray that was started for one job
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}
_ANY_RAY = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
_EMBEDDED = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # otherwise Ray still sends an opt-out report
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only
    "RAY_AUTH_MODE": "token",
}
_LONGEST_TEMP_FOLDER = 25  # Ray's socket paths must stay under 108 bytes


@contextmanager
def environment(settings: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables for the block; None unsets one. Ray accepts many settings in no other way."""

    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in settings}
    apply(settings)
    try:
        yield
    finally:
        apply(before)


def _init(stack: ExitStack, **settings: Any) -> None:
    import ray

    stack.callback(ray.shutdown)
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(**_QUIET, **settings)
    except Exception as error:
        action = "start Ray" if settings["address"] == "local" else f"join Ray at {settings['address']}"
        raise ClusterError(f"cannot {action}: {error}") from None
    finally:
        if on_terminate is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)  # `ray.init` replaces the handler


def _start_embedded(stack: ExitStack, workers: int | None, for_one_job: bool) -> None:
    parent = tempfile.gettempdir()
    private = tempfile.mkdtemp(prefix="dsio", dir=parent if len(parent) <= _LONGEST_TEMP_FOLDER else "/tmp")
    stack.callback(shutil.rmtree, private, ignore_errors=True)
    # Without this file in its home, Ray asks three clouds' metadata services where it runs.
    Path(private, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    stack.callback(ray_private.reread_auth_settings)
    stack.enter_context(environment(_EMBEDDED | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}))
    ray_private.reread_auth_settings()
    stack.enter_context(ray_private.loopback_only())
    # Tasks need the real home, for ~/.aws. A runtime environment gives it to any task, but starts new workers for that.
    home = str(Path.home())
    settings = ray_private.temp_folder_setting(private)
    inherited = {"HOME": private, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with ExitStack() as starting:
        if for_one_job:
            inherited |= {REAL_HOME: home}
            starting.enter_context(ray_private.without_helpers())
        else:
            settings["runtime_env"] = {"env_vars": {"HOME": home}}
        starting.enter_context(environment(inherited))
        _init(stack, address="local", num_cpus=workers, include_dashboard=False, **settings)


def _join(stack: ExitStack, address: str) -> None:
    if "://" in address:
        raise ClusterError(
            f"{urls.public(address)} is not a cluster's own address (HOST:6379). From outside a cluster, use "
            "dsio submit JOB.toml --address http://HOST:8265"
        )
    host, _, port = address.rpartition(":")
    if port.isdigit():
        try:  # Ray itself would retry for many minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except OSError as error:
            raise ClusterError(f"cannot reach Ray at {address}: {error.strerror or error}") from None
    is_in_job = ray_private.is_in_job()  # a submitted job has shipped dsio already
    _init(stack, address=address, runtime_env=None if is_in_job else {"py_modules": [str(PACKAGE)]})


def is_connected() -> bool:
    """Return whether this process is connected to Ray, without importing Ray."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def connect(stack: ExitStack, address: str | None, workers: int | None, for_one_job: bool = False) -> bool:
    """Join Ray at `address`, or start a local one, until `stack` closes. Return whether a local one was started."""
    if is_connected():
        return False
    stack.enter_context(environment(_ANY_RAY))
    if address and address != "local":
        _join(stack, address)
        return False
    _start_embedded(stack, workers, for_one_job)
    return True


def keep_ray_running() -> None:
    """Connect to Ray until the process exits. Ray Data would otherwise start a Ray with its default settings."""
    stack = ExitStack()
    atexit.register(stack.close)
    connect(stack, os.environ.get("RAY_ADDRESS"), None)
