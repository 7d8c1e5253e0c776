"""Finds the Hub's address and the user's token, as `huggingface_hub` does."""

import os
from collections.abc import Mapping
from typing import Any

from dsio.errors import OptionError

READ_ONLY = "hf:// URLs are read-only. Write the dataset elsewhere, and upload it with dsio push"
GOOGLE_LOGIN_METHODS = ("anon", "browser", "cache", "cloud", "google_default")  # gcsfs takes these as its `token`.


def own_settings() -> dict[str, Any]:
    """Return this machine's `endpoint` and `is_offline`, and its `token` if it has one."""
    try:
        from huggingface_hub import constants, get_token
    except ImportError as error:
        raise OptionError(f"cannot open hf:// URLs: {error}; install dsio with its [hub] extra") from None
    token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
    settings = {"endpoint": os.environ.get("HF_ENDPOINT") or constants.ENDPOINT, "is_offline": constants.HF_HUB_OFFLINE}
    return settings | ({"token": token} if token else {})


def given_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `endpoint` and the `token` among a store's options. A token of False becomes an empty one.

    The options of a dataset on S3 or Google Cloud also serve for its referenced media. Their `token` is not the Hub's.
    """
    settings, token = {name: options[name] for name in ["endpoint"] if options.get(name)}, options.get("token")
    if token is False:
        return settings | {"token": ""}
    if not isinstance(token, str) or "secret" in options or token in GOOGLE_LOGIN_METHODS or token.endswith(".json"):
        return settings
    return settings | {"token": token}


def settings_to_use(options: Mapping[str, Any], of_driver: Mapping[str, Any]) -> dict[str, str]:
    """Return the `endpoint` and the `token`, which may be empty: from the options, the driver, or else this machine."""
    own = {} if "token" in of_driver else own_settings()
    settings = {**own, **of_driver, **given_settings(options)}
    if settings["is_offline"]:
        raise OptionError("cannot read hf:// URLs while HF_HUB_OFFLINE is set")
    return {"endpoint": settings["endpoint"], "token": settings.get("token", "")}
