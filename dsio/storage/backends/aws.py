"""Passes the driver's S3 settings to workers, which have neither its environment variables nor its files."""

import atexit
import functools
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dsio.errors import AccessDeniedError

DRIVER_SETTINGS = "dsio_lent"  # the storage option that carries the result of `driver_settings` to a worker
_CREDENTIAL_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_PROFILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE")


def _has_credentials(options: Mapping[str, Any]) -> bool:
    client = options.get("client_kwargs", {})
    return bool({"key", "username", "anon", "session"} & options.keys()) or "aws_access_key_id" in client


def _credentials(session: Any) -> list[dict[str, str]]:
    """Return the credentials that a worker should try, in order. An empty dict means the worker's own."""
    found = session.get_credentials()
    if found is None:
        return [{}]
    key, secret, token = found.get_frozen_credentials()[:3]
    if not token:
        return [{"key": key, "secret": secret}]
    # Temporary credentials expire, so they come last. A worker's own profile or role renews itself.
    profile = [{"profile": session.profile}] if session.profile else []
    return [*profile, {}, {"key": key, "secret": secret, "token": token}]


def driver_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """Collect the S3 credentials, region, endpoint and CA bundle that the driver uses, to send them to workers."""
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

    session, client = Session(profile=options.get("profile")), options.get("client_kwargs", {})
    driver: dict[str, Any] = {}
    try:
        if not _has_credentials(options) and (session.profile or any(map(os.environ.get, _CREDENTIAL_VARIABLES))):
            driver["credentials"] = _credentials(session)
        driver["region"] = os.environ.get("AWS_REGION") or session.get_config_variable("region")
        if "endpoint_url" not in options and "endpoint_url" not in client:
            # Dummy keys stop botocore from searching for credentials.
            unused = session.create_client("s3", aws_access_key_id="-", aws_secret_access_key="-")
            if not unused.meta.endpoint_url.endswith((".amazonaws.com", ".amazonaws.com.cn")):
                driver["endpoint_url"] = unused.meta.endpoint_url
        bundle = client.get("verify", session.get_config_variable("ca_bundle"))
        if isinstance(bundle, str) and os.path.isfile(bundle):
            driver["certificates"] = Path(bundle).read_bytes()
    except (BotoCoreError, ClientError) as error:
        raise AccessDeniedError(f"cannot read the settings for S3: {error}") from None
    return driver


@functools.cache
def _as_file(certificates: bytes) -> str:
    with tempfile.NamedTemporaryFile(prefix="dsio", suffix=".pem", delete=False) as file:
        file.write(certificates)
    atexit.register(Path(file.name).unlink, missing_ok=True)
    return file.name


def with_driver_settings(settings: dict[str, Any], driver: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Merge the driver's settings into s3fs's. Return one dict of s3fs arguments for each credential to try."""
    client = dict(settings.get("client_kwargs", {}))
    if driver.get("region"):
        client.setdefault("region_name", driver["region"])
    if "certificates" in driver:
        client["verify"] = _as_file(driver["certificates"])
    common = settings | {"client_kwargs": client}
    if "endpoint_url" in driver:
        common["endpoint_url"] = driver["endpoint_url"]
    if "credentials" not in driver:
        return [common]
    common.pop("profile", None)
    return [common | credentials for credentials in driver["credentials"]]
