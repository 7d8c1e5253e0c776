"""Opens an SFTP connection, and verifies the server's host key before any password is sent."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import paramiko
from paramiko.hostkeys import HostKeyEntry, InvalidHostKey

from dsio.errors import AccessDeniedError

_KNOWN_HOSTS = ("/etc/ssh/ssh_known_hosts", "~/.ssh/known_hosts")
_POLICIES = {"auto_add": paramiko.AutoAddPolicy, "warning": paramiko.WarningPolicy}
_FLAGS = "--source-option or --storage-option"


def _known_keys(paths: list[str]) -> Iterator[tuple[str, paramiko.PKey]]:
    """Yield each host and key of these known_hosts files, except the keys that they mark as revoked.

    paramiko's own loader fails on a file that has a line with a marker, such as `@cert-authority`.
    """
    entries, revoked = [], []
    for path in paths:
        with suppress(FileNotFoundError), open(os.path.expanduser(path), errors="replace") as file:
            for words in filter(None, map(str.split, file)):
                marker = words.pop(0) if words[0].startswith(("@", "#")) else ""
                with suppress(InvalidHostKey, paramiko.SSHException, ValueError):  # ssh also skips a damaged line.
                    entry = HostKeyEntry.from_line(" ".join(words))
                    if entry and marker == "@revoked":
                        revoked.append(entry.key)
                    elif entry and not marker:
                        entries.append(entry)
    return ((host, entry.key) for entry in entries if entry.key not in revoked for host in entry.hostnames)


class _RequireFingerprint(paramiko.MissingHostKeyPolicy):  # type: ignore[misc]
    """Rejects an unknown host key unless it has the given fingerprint. With None, it rejects every unknown key."""

    def __init__(self, fingerprint: str | None, paths: list[str]) -> None:
        self._fingerprint, self._paths = fingerprint, paths

    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        if self._fingerprint is None:
            raise AccessDeniedError(
                f"the host key of {hostname} is not in {' or '.join(self._paths)}. If {key.fingerprint} is the "
                f"server's {key.get_name()} key, connect once with ssh, or give host_key={key.fingerprint} "
                f"with {_FLAGS}"
            )
        if key.fingerprint != self._fingerprint:
            raise AccessDeniedError(
                f"the {key.get_name()} host key of {hostname} is {key.fingerprint}, but host_key={self._fingerprint} "
                "was given. Ask the server's owner which is right"
            )


class Connection:
    """Opens an SSH `client` and an SFTP session `ftp`. `settings` go to `paramiko.SSHClient.connect`."""

    def __init__(
        self,
        host: str,
        *,
        host_key: str | None = None,
        known_hosts: str | None = None,
        host_key_policy: Any = "reject",
        **settings: Any,
    ) -> None:
        paths = [known_hosts] if known_hosts else list(_KNOWN_HOSTS)
        self.client = paramiko.SSHClient()
        if host_key or host_key_policy in ("reject", None):
            policy: Any = _RequireFingerprint(host_key, paths)
        elif not isinstance(host_key_policy, str):
            policy = host_key_policy  # This is a paramiko policy or the user's own.
        elif not (policy := _POLICIES.get(host_key_policy)):
            raise ValueError(f"host_key_policy takes reject, auto_add or warning, not {host_key_policy!r}")
        self.client.set_missing_host_key_policy(policy)
        for name, key in () if host_key else _known_keys(paths):
            self.client.get_host_keys().add(name, key.get_name(), key)
        try:
            self._open(host, settings)
        except BaseException:
            self.client.close()
            raise

    def _open(self, host: str, settings: dict[str, Any]) -> None:
        try:
            self.client.connect(host, **settings)
        except paramiko.BadHostKeyException as error:
            raise AccessDeniedError(
                f"the host key of {host} is {error.key.fingerprint}, but known_hosts has "
                f"{error.expected_key.fingerprint}, so this may be another server. If its owner has changed the key, "
                f"update known_hosts, or give host_key={error.key.fingerprint} with {_FLAGS}"
            ) from None
        self.ftp = self.client.open_sftp()
        self.ftp.get_channel().settimeout(settings["timeout"])
