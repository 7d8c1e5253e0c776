"""SFTP talks only to a server whose host key the user knows."""

import re
from types import SimpleNamespace

import paramiko
import pytest

import dsio
from dsio.storage import Storage
from tests.support import servers
from tests.support.build import classes, numbered_tars

PASSWORD_ONLY = {"allow_agent": False, "look_for_keys": False}


@pytest.fixture
def server(source, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    known_hosts, logins = tmp_path / ".ssh/known_hosts", []
    with servers.sftp(numbered_tars(source, 1), known_hosts, logins) as url:
        host, key = known_hosts.read_text().strip().split(" ", 1)
        yield SimpleNamespace(url=url, known_hosts=known_hosts, logins=logins, host=host, key=key)


def is_served(server, **options):
    return Storage(PASSWORD_ONLY | options).stat(f"{server.url}/000.tar") is not None


def other_key():
    key = paramiko.ECDSAKey.generate()
    return f"{key.get_name()} {key.get_base64()}"


def test_a_key_in_the_users_known_hosts_is_accepted_among_lines_of_any_kind(server):
    others = ["# a remark", "", f"@cert-authority *.example.org {other_key()}", "cut ssh-rsa AAA", "cut ssh-rsa AAAA"]
    own = f"  {paramiko.HostKeys.hash_host(server.host)}\t{server.key} a remark"
    server.known_hosts.write_text("\r\n".join([*others, own, f"#{server.host} {other_key()}"]))
    assert is_served(server)


def test_an_unknown_server_gets_no_password_and_the_refusal_says_how_to_trust_it(server, out):
    server.known_hosts.unlink()
    with pytest.raises(dsio.DsioError, match=r"host key of \S+ is not in .*known_hosts.*--source-option") as caught:
        dsio.convert(server.url, out, source_options=PASSWORD_ONLY)
    assert (server.logins, out.exists()) == ([], False)
    fingerprint = re.search(r"host_key=(SHA256:\S+)", str(caught.value))[1]
    dsio.convert(server.url, out, source_options=PASSWORD_ONLY | {"host_key": fingerprint})
    assert (classes(out), server.known_hosts.exists()) == (list(range(5)), False)


@pytest.mark.parametrize("policy", ["reject", "auto_add"])
def test_a_changed_key_is_refused(server, policy):
    server.known_hosts.write_text(f"{server.host} {other_key()}")
    with pytest.raises(dsio.DsioError, match="may be another server"):
        is_served(server, host_key_policy=policy)
    assert server.logins == []


def test_a_revoked_key_and_a_wrong_fingerprint_are_refused(server):
    with pytest.raises(dsio.DsioError, match="but host_key=SHA256:other was given"):
        is_served(server, host_key="SHA256:other")
    server.known_hosts.write_text(f"{server.host} {server.key}\n@revoked * {server.key}")
    with pytest.raises(dsio.DsioError, match="host key"):
        is_served(server)
    assert server.logins == []


def test_any_unknown_server_is_accepted_on_request(server):
    server.known_hosts.unlink()
    assert is_served(server, host_key_policy="auto_add")
