"""Runs a job file on a cluster, and follows or stops the job, through Ray's Jobs API."""

import asyncio
import json
import logging
import os
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from dsio.api.converting import check_kind
from dsio.api.datasets.interop import import_optional
from dsio.api.job_file import JobFile
from dsio.api.runtime_env import INSTALLERS, is_package_file, local_working_dir, split_secrets, visible_secrets
from dsio.errors import ClusterError, OptionError
from dsio.options.map_arguments import FlagText
from dsio.runtime.engines.ray_session import PACKAGE, environment
from dsio.runtime.job_package import FLAGS_NAME, JOB_NAME, JOB_PACKAGE, SECRETS_NAME
from dsio.runtime.progress import Progress
from dsio.storage import Storage, urls
from dsio.storage.checksums import hash_file

RESULT_PREFIX = "dsio result: "  # begins the line of the job's log that has its output for --json

_STOP_SECONDS = 60  # from SIGTERM to SIGKILL. Ray's default of 3 is too short to store the rows that are finished.
_FAILED_POLLS = 30
_MESSAGE_LINES = 12
_UNSET_ADDRESSES = {"RAY_ADDRESS": None, "RAY_API_SERVER_ADDRESS": None}  # Ray would prefer these to --address.


def _entrypoint() -> str:
    """Return the job's shell command. It falls back to this interpreter's path if the cluster's `python` lacks Ray."""
    probe = "python -c 'import importlib.util as u; exit(not u.find_spec(\"ray\"))' 2>/dev/null"
    return f'P=python; {probe} || P={shlex.quote(sys.executable)}; exec "$P" -m dsio.cli.submitted'


def _copy(file: str | Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(file, target)


def _write_job(job: JobFile, package: Path, secrets: dict[str, str], as_json: bool, max_table_bytes: int) -> None:
    """Write the package with the job file, its secret variables, the flags for `dsio run` and a small `--from`."""
    options = job.options()
    keys = {name: value for name, value in job.arguments.items() if name != "address"} | {"command": job.command.name}
    if "features" in keys:
        keys["features"] = options.features.to_dict()
    # A value from the command line stays text until the cluster has loaded the map, whose parameters give its type.
    untyped = {name: value for name, value in options.map_args.items() if isinstance(value, FlagText)}
    flags = [f"--map-arg={name}={text}" for name, text in untyped.items()] + ["--json"] * as_json
    table, names_media = keys.get("table", ""), "file_column" in keys or "media_root" in keys
    if os.path.isfile(table) and os.path.getsize(table) <= max_table_bytes and not names_media:
        keys["table"] = f"table/{os.path.basename(table)}"
        _copy(table, package / keys["table"])
    try:
        text = json.dumps(keys)
    except TypeError:
        raise OptionError(f"{job.path}: to submit a date or a time, write it in quotes") from None
    package.mkdir(exist_ok=True)
    files = {"__init__.py": "", JOB_NAME: text, FLAGS_NAME: json.dumps(flags), SECRETS_NAME: json.dumps(secrets)}
    for name, content in files.items():
        (package / name).write_text(content)


def _uploaded_requirement(requirement: str, working_dir: Path) -> str:
    """Copy a local wheel into the working directory, and return the requirement by which a node installs it."""
    if not (is_package_file(requirement) and os.path.isfile(requirement)):
        return requirement
    # Ray reuses an environment for the same list of requirements, so a rebuilt wheel needs a new path.
    name = f"dsio-packages/{hash_file(Storage(), requirement, None)}/{os.path.basename(requirement)}"
    _copy(requirement, working_dir / name)
    return f"${{RAY_RUNTIME_ENV_CREATE_WORKING_DIR}}/{name}"


def _stage(job: JobFile, folder: Path, as_json: bool, progress: Progress) -> dict[str, Any]:
    """Copy all that the job needs into `folder`, and return the runtime environment with which Ray uploads it."""
    from dsio.api.job_upload import MAX_BYTES, Upload  # It needs the cluster extra.

    runtime_env, secrets = split_secrets(job.runtime_env)
    _write_job(job, folder / JOB_PACKAGE, secrets, as_json, MAX_BYTES)
    runtime_env.pop("excludes", None)  # Ray would apply them to dsio's own package too, so `Upload` applies them.
    if "working_dir" not in runtime_env or local_working_dir(runtime_env):
        upload, working_dir = Upload(job), folder / "working_dir"
        for warning in upload.warnings():
            progress.warn(warning)
        for name, file in upload.files.items():
            _copy(file, working_dir / name)
        for key in runtime_env.keys() & INSTALLERS:
            packages = [_uploaded_requirement(line, working_dir) for line in runtime_env[key]["packages"]]
            runtime_env[key] = runtime_env[key] | {"packages": packages}
        runtime_env.pop("working_dir", None)
        runtime_env |= {"working_dir": str(working_dir)} if working_dir.exists() else {}
    return runtime_env | {
        "py_modules": [str(PACKAGE), str(folder / JOB_PACKAGE), *runtime_env.get("py_modules", ())],
        "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_SECONDS)} | runtime_env.get("env_vars", {}),
    }


class Cluster:
    """Connects to the dashboard of a Ray cluster, to submit a job or to find one."""

    def __init__(self, address: str) -> None:
        if not urls.is_web(address):
            raise OptionError(f"--address takes the URL of Ray's dashboard, such as http://HOST:8265, not {address}")
        for module in ("aiohttp_cors", "pathspec"):
            import_optional(module, "cluster")
        self._jobs = import_optional("ray.job_submission", "cluster")
        for logger in ("ray", "ray.dashboard.modules.dashboard_sdk", "ray.dashboard.modules.job.sdk"):
            logging.getLogger(logger).setLevel(logging.ERROR)  # Each sets its own level, and reports routine steps.
        self._address, self._name = address, urls.public(address)

    def _client(self) -> Any:
        with environment(_UNSET_ADDRESSES):
            return self._jobs.JobSubmissionClient(self._address)

    def _failure(self, action: str, error: Exception) -> ClusterError:
        """Describe an error of Ray's client. It raises an `OSError` if the dashboard cannot be reached."""
        return ClusterError(f"{action} {self._name}: {urls.public(str(error))}", retryable=isinstance(error, OSError))

    def submit(self, job: JobFile, as_json: bool, progress: Progress, allow_visible_secrets: bool) -> "SubmittedJob":
        """Upload dsio, the job and the user's files, and start the job. With `as_json`, it has a `result`."""
        if not allow_visible_secrets and (places := visible_secrets(job.runtime_env)):
            raise OptionError(
                f"{job.path}: there seems to be a credential in runtime_env's {' and '.join(places)}. Ray itself needs "
                "that value, and would show it to everyone who can open its dashboard. Set a variable on the nodes and "
                "write ${NAME} in the credential's place, or give --allow-visible-secrets"
            )
        options = job.options()
        if ":" not in options.kind and not job.runtime_env:  # Otherwise the source may load only on the cluster.
            check_kind(options)
        with tempfile.TemporaryDirectory() as folder:
            runtime_env = _stage(job, Path(folder), as_json, progress)
            try:
                client = self._client()
                job_id = client.submit_job(entrypoint=_entrypoint(), runtime_env=runtime_env)
            except Exception as error:  # The client raises all kinds of errors.
                raise self._failure("cannot submit to", error) from None
        return SubmittedJob(job_id, client, self._name)

    def find(self, job_id: str) -> "SubmittedJob":
        """Return the job with the id that `submit` printed. Raise `ClusterError` if the cluster has none."""
        job_id = quote(job_id.strip(), safe="")  # The client puts it into a URL as it is.
        if not job_id:
            raise OptionError("the job's id is empty; give the one that dsio submit printed")
        try:
            client = self._client()
            client.get_job_info(job_id)
        except Exception as error:  # The client raises all kinds of errors.
            raise self._failure(f"cannot find the job {job_id} at", error) from None
        return SubmittedJob(job_id, client, self._name)


class SubmittedJob:
    """Reads the log and the result of a job on a cluster, or stops it."""

    def __init__(self, job_id: str, client: Any, cluster_name: str) -> None:
        self.id, self._client, self._cluster_name = job_id, client, cluster_name

    def _ask(self, request: Callable[[str], Any]) -> Any:
        """Make a request about this job, and retry it while the cluster cannot be reached."""
        for _ in range(_FAILED_POLLS):
            try:
                return request(self.id)
            except (OSError, RuntimeError):
                time.sleep(1)
        raise ClusterError(
            f"lost contact with {self._cluster_name}; the job {self.id} may still be running", retryable=True
        )

    def _info(self) -> Any:
        return self._ask(self._client.get_job_info)

    def state(self) -> str:
        """Return Ray's state of the job in lower case: pending, running, succeeded, failed or stopped."""
        return str(self._info().status.value).lower()

    def log(self) -> str:
        """Return the log so far. If the job failed before it could start, return Ray's explanation."""
        info = self._info()
        never_ran = info.status == "FAILED" and info.driver_exit_code is None
        return str(self._ask(self._client.get_job_logs)) + (f"{info.message}\n" if never_ran else "")

    def follow(self, show: Callable[[str], None]) -> int:
        """Pass the log to `show` until the job ends, and return dsio's exit status. Raise on any other ending."""
        shown = 0

        async def tail() -> None:
            nonlocal shown
            seen = 0
            async for text in self._client.tail_job_logs(self.id):
                show(text[max(0, shown - seen) :])
                seen += len(text)
                shown = max(shown, seen)

        while True:
            try:
                asyncio.run(tail())
            except Exception:  # A dropped connection does not mean that the job has ended.
                time.sleep(1)
            info = self._info()
            if info.status.is_terminal():
                break
        show(self._ask(self._client.get_job_logs)[shown:])
        if info.status == "SUCCEEDED":
            return 0
        if info.driver_exit_code in (1, 2, 130):
            return int(info.driver_exit_code)
        first, *others = urls.public(str(info.message)).strip().split("\n")
        if first.startswith("runtime_env"):  # The last lines have what pip said.
            cause = "\n".join(others[-_MESSAGE_LINES:] or [first])
            raise ClusterError(f"Ray could not set up the runtime_env of the job {self.id}:\n{cause}")
        ending = f"the job {self.id} ended as {info.status}: {first.rstrip('.')}"
        raise ClusterError(f"{ending}. Submit it again to go on", retryable=info.status != "STOPPED")

    def result(self) -> Any:
        """Return what a finished job printed for `--json`: its report or its error."""
        _, found, rest = self.log().rpartition(f"\n{RESULT_PREFIX}")
        if not found:
            raise ClusterError(f"the job {self.id} ended without a result; dsio logs shows why")
        return json.JSONDecoder().raw_decode(rest)[0]

    def stop(self) -> str:
        """Send the job SIGTERM, wait until it has stored its work and ended, and return a sentence on the outcome."""
        if (status := self._info().status).is_terminal():
            return f"The job {self.id} had already ended as {status}."
        self._ask(self._client.stop_job)
        deadline = time.monotonic() + 2 * _STOP_SECONDS
        while not (status := self._info().status).is_terminal():
            if time.monotonic() > deadline:
                raise ClusterError(f"the job {self.id} was told to stop, and is still {status}")
            time.sleep(0.25)
        if status != "STOPPED":
            return f"The job {self.id} ended as {status} before it could be stopped."
        return f"Stopped the job {self.id}. Finished work is kept: submit it again to go on."
