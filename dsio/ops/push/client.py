"""Makes the requests of a push through `huggingface_hub`."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple, Self

import huggingface_hub
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, errors, utils
from huggingface_hub.hf_api import RepoFile

from dsio.errors import AccessDeniedError, OptionError
from dsio.ops.push.failures import translated
from dsio.sizes import format_bytes
from dsio.storage import urls
from dsio.storage.backends.hub.library_settings import with_timeouts
from dsio.storage.backends.hub.log_redaction import redacting_logs

_INVALID, _TOO_LARGE = 400, 413


class RemoteFile(NamedTuple):
    size: int
    sha256: str | None  # None for a small file that git itself stores


@dataclass(frozen=True)
class HubClient:
    """Reads and writes one dataset repository. Each method tries once, so call it through `patiently`.

    Workers get the driver's token inside this object, as a part of the stage. It is in no variable and no file.
    """

    repo: str
    endpoint: str
    token: str = field(repr=False)

    @classmethod
    def of(cls, repo: str, token: str | None) -> Self:
        """Return the client for `USER/NAME`. The token defaults to `HF_TOKEN`, and then to that of `hf auth login`."""
        name = str(repo).removeprefix("hf://datasets/")
        try:
            utils.validate_repo_id(name)
        except ValueError:
            name = ""
        if "/" not in name:
            raise OptionError(f"name the repository as USER/NAME, not as {urls.public(str(repo))!r}")
        token = (token if isinstance(token, str) else huggingface_hub.get_token() or "").strip()
        if not re.fullmatch("[!-~]+", token):
            problem = "the token has spaces or other odd characters" if token else "there is no token"
            raise AccessDeniedError(f"cannot push to {name}: {problem}. Set HF_TOKEN, or run hf auth login")
        return cls(name, os.environ.get("HF_ENDPOINT", "").rstrip("/") or constants.ENDPOINT, token)

    @property
    def url(self) -> str:
        return urls.public(f"{self.endpoint}/datasets/{self.repo}")

    @contextmanager
    def _api(self, action: str) -> Iterator[HfApi]:
        try:
            with with_timeouts(), redacting_logs(self.token):
                yield HfApi(endpoint=self.endpoint, token=self.token, library_name="dsio")
        except Exception as error:  # The library raises all kinds of errors.
            raise translated(error, f"cannot {action} {self.url}", self.endpoint, self.token) from None

    def head(self) -> tuple[str | None, bool] | None:
        """Return the newest commit and whether the repository is private, or None if the token sees no repository."""
        with self._api("read") as api:
            try:
                info = api.dataset_info(self.repo)
            except errors.RepositoryNotFoundError:
                return None
        return info.sha, bool(info.private)

    def files(self, commit: str) -> dict[str, RemoteFile]:
        with self._api("list") as api:
            tree = api.list_repo_tree(self.repo, recursive=True, revision=commit, repo_type="dataset")
            files = [entry for entry in tree if isinstance(entry, RepoFile)]
        return {file.path: RemoteFile(file.size, file.lfs.sha256 if file.lfs else None) for file in files}

    def read(self, commit: str, name: str) -> bytes:
        """Return the content of a small file, without leaving it in the library's cache."""
        with self._api(f"read {name} of"):
            url = huggingface_hub.hf_hub_url(
                self.repo, name, repo_type="dataset", revision=commit, endpoint=self.endpoint
            )
            response = utils.get_session().get(url, headers=utils.build_hf_headers(token=self.token))
            utils.hf_raise_for_status(response)
            return bytes(response.content)

    def check_card(self, card: bytes) -> None:
        """Raise if the Hub would refuse a commit with this card."""
        with self._api("push to"):
            # The library's `DatasetCard.validate` takes neither an endpoint nor a token.
            response = utils.get_session().post(
                f"{self.endpoint}/api/validate-yaml",
                json={"content": card.decode(), "repoType": "dataset"},
                headers=utils.build_hf_headers(token=self.token),
            )
            if response.status_code == _TOO_LARGE:
                raise ValueError(
                    f"the Hub refuses a card of {format_bytes(len(card))}. The card lists each file and each class, so "
                    "join shards with dsio compact, or store labels with very many classes as text"
                )
            if response.status_code == _INVALID and (problems := response.json().get("errors")):
                raise ValueError(f"the Hub refuses the card: {'; '.join(str(own.get('message')) for own in problems)}")
            utils.hf_raise_for_status(response)

    def create(self, is_private: bool) -> None:
        with self._api("create") as api:
            api.create_repo(self.repo, repo_type="dataset", private=is_private, exist_ok=True)

    def upload(self, name: str, file: BinaryIO) -> CommitOperationAdd:
        """Send a file's content, unless the Hub has it. Return the small object with which a commit adds the file."""
        file.seek(0)
        addition = CommitOperationAdd(name, file)
        with self._api(f"upload {name} to") as api:
            # A .gitignore in the repository would silently keep the file out of the commit.
            api.preupload_lfs_files(self.repo, [addition], repo_type="dataset", gitignore_content="")
        if addition.path_or_fileobj is file:  # The Hub wants this small file inside the commit.
            file.seek(0)
            addition.path_or_fileobj = file.read()
        return addition

    def commit(
        self,
        parent: str | None,
        message: str,
        uploaded: Iterable[Any],
        written: Mapping[str, bytes],
        deleted: list[str],
    ) -> str:
        """Make a commit and return its id. Raise `TransientError` if `parent` is not the newest commit.

        After any `TransientError`, the commit may have been made nevertheless.
        """
        additions = [CommitOperationAdd(name, data) for name, data in written.items()]
        with self._api("commit to") as api:
            api.preupload_lfs_files(self.repo, additions, repo_type="dataset", free_memory=False, gitignore_content="")
            operations = [*uploaded, *additions, *map(CommitOperationDelete, deleted)]
            made = api.create_commit(
                self.repo, operations, commit_message=message, repo_type="dataset", parent_commit=parent
            )
        return str(made.oid)

    def squash(self) -> None:
        with self._api("squash the history of") as api:
            api.super_squash_history(self.repo, repo_type="dataset", commit_message="Squash the history with dsio")
