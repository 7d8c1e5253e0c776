"""Runs a job file on a cluster, through Ray's Jobs API."""

import asyncio
import importlib.machinery
import logging
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dsio.api.datasets.interop import import_optional
from dsio.api.job_file import JobFile
from dsio.errors import ClusterError, OptionError
from dsio.options import Options
from dsio.runtime.engines.ray_session import PACKAGE, environment
from dsio.storage import urls

_JOB = "dsio-job.json"
_FAILED_POLLS = 30
_UNSET_ADDRESSES = {"RAY_ADDRESS": None, "RAY_API_SERVER_ADDRESS": None}  # Ray would prefer these to --address.


def _copy_user_code(job: JobFile, name: str, target: Path) -> None:
    """Copy the top-level package of `module:name`, and the modules beside it, to `target`, unless it is installed."""
    top = name.partition(":")[0].partition(".")[0]
    search_path = [str(job.folder), str(Path.cwd()), *(path for path in sys.path if "-packages" not in path)]
    spec = importlib.machinery.PathFinder.find_spec(top, search_path) if top else None
    if spec is None:
        return
    folders = list(spec.submodule_search_locations or ())
    if folders:
        ignored = shutil.ignore_patterns("__pycache__", ".*")
        shutil.copytree(folders[0], target / top, ignore=ignored, dirs_exist_ok=True)
    for module in Path(folders[0] if folders else str(spec.origin)).parent.glob("*.py"):
        shutil.copy(module, target)


def _entrypoint() -> str:
    """Return the job's shell command. It falls back to this interpreter's path if the cluster's `python` lacks Ray."""
    probe = "python -c 'import importlib.util as u; exit(not u.find_spec(\"ray\"))' 2>/dev/null"
    return f'P=python; {probe} || P={shlex.quote(sys.executable)}; exec "$P" -m dsio run {_JOB}'


class Submission:
    """Submits a job to a cluster, with dsio and the user's code, and then follows or stops the job."""

    def __init__(self, job: JobFile, address: str) -> None:
        if not urls.is_web(address):
            raise OptionError(f"--address takes the URL of Ray's dashboard, such as http://HOST:8265, not {address}")
        import_optional("aiohttp_cors", "cluster")
        jobs = import_optional("ray.job_submission", "cluster")
        logging.getLogger("ray").setLevel(logging.ERROR)
        logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.ERROR)
        self._address = urls.public(address)
        with tempfile.TemporaryDirectory() as folder:
            options = Options.parse(job.options)
            for name in filter(None, [options.map, *options.steps]):
                _copy_user_code(job, str(name), Path(folder))
            Path(folder, _JOB).write_text(job.to_json())  # Ray would display secrets in arguments or variables.
            try:
                with environment(_UNSET_ADDRESSES):
                    self._client = jobs.JobSubmissionClient(address)
                shipped = {"working_dir": folder, "py_modules": [str(PACKAGE)]}
                self.id: str = self._client.submit_job(entrypoint=_entrypoint(), runtime_env=shipped)
            except Exception as error:  # The client raises all kinds of errors.
                raise ClusterError(f"cannot submit to {self._address}: {urls.public(str(error))}") from None

    def _info(self) -> Any:
        """Return the job's status from Ray, retrying while the cluster cannot be reached."""
        for _ in range(_FAILED_POLLS):
            try:
                return self._client.get_job_info(self.id)
            except (OSError, RuntimeError):
                time.sleep(1)
        raise ClusterError(f"lost contact with {self._address}; the job {self.id} may still be running")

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
        show(self._client.get_job_logs(self.id)[shown:])
        if info.status == "SUCCEEDED":
            return 0
        if info.driver_exit_code in (1, 2, 130):
            return int(info.driver_exit_code)
        raise ClusterError(
            f"the job {self.id} ended as {info.status}: {str(info.message).splitlines()[0]}. Submit it again to go on"
        )

    def stop(self) -> None:
        self._client.stop_job(self.id)
