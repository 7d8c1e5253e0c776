"""Lending the driver's settings for S3 to workers, which have neither its variables nor its files."""

import atexit
import functools
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dsio.errors import AccessDeniedError

LENT = "dsio_lent"  # the storage option under which a worker gets what `lend` gave
_CHOOSE_CREDENTIALS = ("AWS_ACCESS_KEY_ID", "AWS_PROFILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE")


def _names_credentials(options: Mapping[str, Any]) -> bool:
    client = options.get("client_kwargs", {})
    return bool({"key", "username", "anon", "session"} & options.keys()) or "aws_access_key_id" in client


def _credentials(session: Any) -> list[dict[str, str]]:
    """In the order in which a worker tries them. With none named, it uses its own."""
    found = session.get_credentials()
    if found is None:
        return [{}]
    key, secret, token = found.get_frozen_credentials()[:3]
    if not token:
        return [{"key": key, "secret": secret}]
    # These will expire. A worker's own profile or role renews itself.
    profile = [{"profile": session.profile}] if session.profile else []
    return [*profile, {}, {"key": key, "secret": secret, "token": token}]


def lend(options: Mapping[str, Any]) -> dict[str, Any]:
    """What this process would take from its variables and its profile, beside these options."""
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

    session, client = Session(profile=options.get("profile")), options.get("client_kwargs", {})
    lent: dict[str, Any] = {}
    try:
        if not _names_credentials(options) and (session.profile or any(map(os.environ.get, _CHOOSE_CREDENTIALS))):
            lent["credentials"] = _credentials(session)
        lent["region"] = os.environ.get("AWS_REGION") or session.get_config_variable("region")
        if "endpoint_url" not in options and "endpoint_url" not in client:
            # With keys of no use, so that none are sought.
            unused = session.create_client("s3", aws_access_key_id="-", aws_secret_access_key="-")
            if not unused.meta.endpoint_url.endswith((".amazonaws.com", ".amazonaws.com.cn")):
                lent["endpoint_url"] = unused.meta.endpoint_url
        bundle = client.get("verify", session.get_config_variable("ca_bundle"))
        if isinstance(bundle, str) and os.path.isfile(bundle):
            lent["certificates"] = Path(bundle).read_bytes()
    except (BotoCoreError, ClientError) as error:
        raise AccessDeniedError(f"cannot read the settings for S3: {error}") from None
    return lent


@functools.cache
def _as_file(certificates: bytes) -> str:
    with tempfile.NamedTemporaryFile(prefix="dsio", suffix=".pem", delete=False) as file:
        file.write(certificates)
    atexit.register(Path(file.name).unlink, missing_ok=True)
    return file.name


def borrowed(settings: dict[str, Any], lent: Mapping[str, Any]) -> list[dict[str, Any]]:
    """s3fs's settings with what was lent, once for each set of credentials."""
    client = dict(settings.get("client_kwargs", {}))
    if lent.get("region"):
        client.setdefault("region_name", lent["region"])
    if "certificates" in lent:
        client["verify"] = _as_file(lent["certificates"])
    common = settings | {"client_kwargs": client}
    if "endpoint_url" in lent:
        common["endpoint_url"] = lent["endpoint_url"]
    if "credentials" not in lent:
        return [common]
    common.pop("profile", None)
    return [common | credentials for credentials in lent["credentials"]]
