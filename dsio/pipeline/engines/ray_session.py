"""Joining the user's Ray cluster, or starting an embedded Ray that talks to nothing but this machine."""

import atexit
import importlib
import logging
import os
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dsio.errors import ClusterError
from dsio.options import Options
from dsio.pipeline.progress import Progress
from dsio.sources.plan import Source
from dsio.storage import urls

if TYPE_CHECKING:
    from dsio.pipeline.engines.ray_tasks import RayEngine

PACKAGE = Path(__file__).parents[2]
REAL_HOME = "DSIO_REAL_HOME"  # set only in the workers of a Ray that was started for one job
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}
_ANY_RAY = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
_EMBEDDED = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # or it reports that reports are off
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only
    "RAY_AUTH_MODE": "token",
}
_LONGEST_TEMP_FOLDER = 25  # Ray's socket paths must stay under 108 bytes


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _init(stack: ExitStack, **settings: Any) -> None:
    import ray

    stack.callback(ray.shutdown)
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(**_QUIET, **settings)
    except Exception as error:
        raise ClusterError(
            f"cannot {'start Ray' if settings['address'] == 'local' else 'join Ray at ' + settings['address']}: {error}"
        ) from None
    finally:
        if on_terminate is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)  # Ray replaces it


def _reread_auth_settings() -> None:
    """Ray keeps the first mode and token that it reads, and the user may run a Ray of their own before or after."""
    raylet = importlib.import_module("ray._raylet")
    raylet.Config.initialize("")
    raylet.AuthenticationTokenLoader.instance().reset_cache()


def _start_embedded(stack: ExitStack, workers: int | None, for_one_job: bool) -> None:
    parent = tempfile.gettempdir()
    private = tempfile.mkdtemp(prefix="dsio", dir=parent if len(parent) <= _LONGEST_TEMP_FOLDER else "/tmp")
    stack.callback(shutil.rmtree, private, ignore_errors=True)
    # Without this file in its home, Ray asks three clouds' metadata services where it runs.
    Path(private, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    stack.callback(_reread_auth_settings)
    stack.enter_context(_environment(_EMBEDDED | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}))
    _reread_auth_settings()
    from ray._private import ray_constants

    stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
    ray_constants.ENABLE_RAY_CLUSTER = False  # read at import, which may have been before this
    # Tasks need the real home, for ~/.aws. A runtime environment gives it to any task, but starts new workers for that.
    home = str(Path.home())
    settings = {} if for_one_job else {"runtime_env": {"env_vars": {"HOME": home}}}
    inherited = {"HOME": private, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with _environment(inherited | ({REAL_HOME: home} if for_one_job else {})):
        _init(stack, address="local", num_cpus=workers, include_dashboard=False, _temp_dir=private, **settings)


def _join(stack: ExitStack, address: str) -> None:
    if "://" in address:
        raise ClusterError(
            f"{urls.public(address)} is not a cluster's own address (HOST:6379). From outside a cluster, use "
            "dsio submit JOB.toml --address http://HOST:8265"
        )
    host, _, port = address.rpartition(":")
    if port.isdigit():
        try:  # Ray itself would go on trying for many minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except OSError as error:
            raise ClusterError(f"cannot reach Ray at {address}: {error.strerror or error}") from None
    is_in_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ  # which has shipped what it needs
    _init(stack, address=address, runtime_env=None if is_in_job else {"py_modules": [str(PACKAGE)]})


def connect(stack: ExitStack, address: str | None, workers: int | None, for_one_job: bool = False) -> bool:
    """Returns whether the Ray is an embedded one."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return False
    stack.enter_context(_environment(_ANY_RAY))
    if address and address != "local":
        _join(stack, address)
        return False
    _start_embedded(stack, workers, for_one_job)
    return True


@contextmanager
def ray_engine(address: str | None, source: Source, options: Options, progress: Progress) -> Iterator["RayEngine"]:
    with ExitStack() as stack:
        is_embedded = connect(stack, address, options.workers, for_one_job=True)
        from dsio.pipeline.engines.ray_tasks import RayEngine

        yield RayEngine(source, options.workers, is_embedded, progress)


def keep_ray_running() -> None:
    """For Ray Data, which would otherwise start a Ray with its default settings."""
    stack = ExitStack()
    atexit.register(stack.close)
    connect(stack, os.environ.get("RAY_ADDRESS"), None)
