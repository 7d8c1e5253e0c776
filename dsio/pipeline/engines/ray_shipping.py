"""Getting a job to workers that have neither the driver's credentials nor the user's modules."""

import os
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import ray

from dsio.errors import ClusterError
from dsio.pipeline.job import Job
from dsio.sources.functions import own_package
from dsio.storage import Folder, Storage


def _with_aws_settings(options: dict[str, Any], url: str) -> dict[str, Any]:
    """As task arguments, and not in `runtime_env`, which Ray shows to whoever looks at the job."""
    if not url.startswith(("s3://", "s3a://")):
        return options
    client, environment = options.get("client_kwargs", {}), os.environ.get
    added: dict[str, Any] = {}
    if not ({"key", "username", "anon", "profile"} & options.keys() or "aws_access_key_id" in client):
        added = {
            "key": environment("AWS_ACCESS_KEY_ID"),
            "secret": environment("AWS_SECRET_ACCESS_KEY"),
            "token": environment("AWS_SESSION_TOKEN"),
        }
    if "endpoint_url" not in client:
        added["endpoint_url"] = environment("AWS_ENDPOINT_URL_S3") or environment("AWS_ENDPOINT_URL")
    if region := environment("AWS_REGION") or environment("AWS_DEFAULT_REGION"):
        options = options | {"client_kwargs": {"region_name": region} | client}
    return {name: value for name, value in added.items() if value} | options


def ship(job: Job, source_names: list[str], functions: list[Any]) -> Any:
    """Put the job in Ray's object store, once for all its tasks."""
    assert job.output
    remote_source = next((name for name in source_names if "://" in name), "")
    options = replace(job.options, source_options=_with_aws_settings(job.options.source_options, remote_source))
    output = Folder(job.output.url, Storage(_with_aws_settings(job.output.storage.options, job.output.url)))
    job = replace(job, options=options, output=output)
    packages = {
        package for function in (job.options.map, *functions) if function and (package := own_package(function))
    }
    with ExitStack() as stack, suppress(TypeError):  # a module that cannot be pickled must be importable there
        for package in packages - ray.cloudpickle.list_registry_pickle_by_value():
            ray.cloudpickle.register_pickle_by_value(sys.modules[package])
            stack.callback(ray.cloudpickle.unregister_pickle_by_value, sys.modules[package])
        return ray.put(job)
    try:
        return ray.put(job)
    except TypeError as error:
        raise ClusterError(
            f"the job cannot be sent to Ray's workers: {str(error).partition(chr(10))[0]}; try --engine local"
        ) from None
