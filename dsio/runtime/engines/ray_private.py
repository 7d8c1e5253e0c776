"""Contains every use of Ray's private names, for which Ray has no public equivalent.

pyproject.toml bounds Ray's version because of them, and tests/run/test_ray_private.py tests each.
"""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_HELPERS = ("start_monitor", "start_api_server", "start_log_monitor")


def reread_auth_settings() -> None:
    """Make Ray reread its authentication mode and token, which it caches: the user may run their own Ray too."""
    raylet = importlib.import_module("ray._raylet")
    raylet.Config.initialize("")
    raylet.AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def loopback_only() -> Iterator[None]:
    """Make Ray listen on loopback only. Ray reads the variable for this on import, which may have happened already."""
    constants: Any = importlib.import_module("ray._private.ray_constants")
    before, constants.ENABLE_RAY_CLUSTER = constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        constants.ENABLE_RAY_CLUSTER = before


@contextmanager
def without_helpers() -> Iterator[None]:
    """Start Ray without its autoscaler, API server and log forwarder, which take half of its startup time."""
    node: Any = importlib.import_module("ray._private.node").Node
    before = {name: getattr(node, name) for name in _HELPERS}
    try:
        for name in _HELPERS:
            setattr(node, name, lambda *arguments, **settings: None)
        yield
    finally:
        for name, method in before.items():
            setattr(node, name, method)


def temp_folder_setting(folder: str) -> dict[str, Any]:
    return {"_temp_dir": folder}


def is_in_job() -> bool:
    """Return whether Ray's Jobs API started this process."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def is_dataset(data: Any) -> bool:
    """Return whether an instance of one of Ray's classes is a Ray Data dataset."""
    return hasattr(data, "iter_internal_ref_bundles")


def blocks_in_order(dataset: Any) -> list[tuple[Any, int]]:
    """Execute a Ray dataset without changing its settings, and return each block's reference and size in order."""
    ordered = type(dataset).copy(dataset, _deep_copy=True)
    ordered.context.execution_options.preserve_order = True
    return [
        (block, metadata.size_bytes)
        for bundle in ordered.iter_internal_ref_bundles()
        for block, metadata in zip(bundle.block_refs, bundle.metadata, strict=True)
    ]
