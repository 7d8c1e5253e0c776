"""Getting a stage to workers that have neither the driver's credentials nor the user's modules."""

from dataclasses import replace
from typing import Any

import ray

from dsio.errors import ClusterError
from dsio.run.stage import BoundStage
from dsio.storage import Folder, Storage, aws
from dsio.user_code import packed


def _with_aws_settings(options: dict[str, Any], url: str) -> dict[str, Any]:
    """As task arguments, and not in `runtime_env`, which Ray shows to whoever looks at the job."""
    return options | {aws.LENT: aws.lend(options)} if url.startswith(("s3://", "s3a://")) else options


def ship(assignment: BoundStage) -> Any:
    """Put it in Ray's object store, once for all its tasks."""
    env = assignment.env
    remote_source = next((name for name in env.source_names if name.startswith("s3")), "")
    source = Storage(_with_aws_settings(env.source.options, remote_source))
    output = Folder(env.output.url, Storage(_with_aws_settings(env.output.storage.options, env.output.url)))
    shipped = BoundStage(assignment.stage, replace(env, source=source, output=output))
    try:
        return packed(ray.cloudpickle, ray.put, shipped, env.functions)
    except TypeError as error:
        raise ClusterError(
            f"the job cannot be sent to Ray's workers: {str(error).partition(chr(10))[0]}; try --engine local"
        ) from None
