"""A mock of the Hugging Face Hub on loopback, for the real `huggingface_hub` and `datasets`. No package offers one.

It keeps dataset repositories in memory, with their history. It serves reads (revisions, trees, paths-info, and files
with ranges) and writes (LFS uploads, commits and squashes), enforces the Hub's documented limits, and logs every
request. Like the Hub, it redirects to another host for the content of LFS files. It does not speak Xet.
The main branch of each repository can also be read as the bucket of the same name.
"""

import base64
import hashlib
import io
import json
import re
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pyarrow.parquet as pq
import pytest
import yaml

from tests.support import servers
from tests.support.build import as_bytes

TOKEN, READ_TOKEN = "hf_" + "w" * 34, "hf_" + "r" * 34
SIGNATURE = "signature-of-the-storage-host"

_LFS_SUFFIXES = (".parquet", ".arrow", ".tar", ".zip", ".gz", ".bin", ".npy", ".png", ".jpg", ".wav", ".flac", ".mp4")
_MAX_REGULAR_BYTES = 10**7
_LICENSES = ("mit", "apache-2.0", "cc-by-4.0", "cc0-1.0", "other")
_REPO = r"(?P<repo>[^/]+/[^/]+?)"
_API = rf"/api/datasets/{_REPO}"
# The kind of each request, which is also the name of the method that answers it.
_ROUTES = {
    "create": r"POST /api/repos/create",
    "validate": r"POST /api/validate-yaml",
    "info": rf"GET {_API}(?:/revision/(?P<revision>[^/]+))?",
    "tree": rf"GET {_API}/tree/(?P<revision>[^/]+)/?(?P<path>.*)",
    "paths_info": rf"POST {_API}/paths-info/(?P<revision>[^/]+)",
    "preupload": rf"POST {_API}/preupload/(?P<revision>[^/]+)",
    "commit": rf"POST {_API}/commit/(?P<revision>[^/]+)",
    "squash": rf"POST {_API}/super-squash/(?P<revision>[^/]+)",
    "batch": rf"POST /datasets/{_REPO}\.git/info/lfs/objects/batch",
    "resolve": rf"(?:GET|HEAD) /datasets/{_REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)",
    "bucket_info": rf"GET /api/buckets/{_REPO}",
    "bucket_tree": rf"GET /api/buckets/{_REPO}/tree/?(?P<path>.*)",
    "bucket_paths_info": rf"POST /api/buckets/{_REPO}/paths-info",
    "bucket_resolve": rf"GET /buckets/{_REPO}/resolve/(?P<path>.+)",
    "upload": rf"PUT /storage/{_REPO}/(?P<path>\w+)",
    "download": rf"(?:GET|HEAD) /storage/{_REPO}/(?P<path>\w+)",
}
_WRITES = ("create", "preupload", "commit", "squash", "batch")


class Refusal(Exception):
    """Makes the Hub answer with an error. A hook may raise it too."""

    def __init__(self, status, message="refused", code=None, headers=(), body=None):
        self.status = status
        gateways_page = b"<html>Gateway error</html>" if status in (502, 504) else None
        self.body = body or gateways_page or json.dumps({"error": message}).encode()
        self.headers = {"X-Error-Message": message, **({"X-Error-Code": code} if code else {}), **dict(headers)}


class Drop(Exception):
    """Makes the Hub close the connection without an answer, if a hook raises it."""


@dataclass
class Blob:
    data: bytes
    is_lfs: bool

    @cached_property
    def sha256(self):
        return hashlib.sha256(self.data).hexdigest()

    @cached_property
    def oid(self):
        return hashlib.sha1(b"blob %d\0%s" % (len(self.data), self.data)).hexdigest()


@dataclass
class Request:
    kind: str  # a key of `_ROUTES`, or "unknown"
    method: str
    headers: dict
    query: dict
    repo: str = ""
    revision: str = "main"
    path: str = ""
    received: int = 0  # the bytes of its body
    sent: int = 0  # the bytes of the answer's body
    status: int = 0


def front_matter(files):
    """Return the front matter of the card among a repository's files."""
    match = re.match(rb"\s*---\r?\n(.*?)\r?\n---", files.get("README.md", b""), re.DOTALL)
    return (yaml.safe_load(match[1]) if match else None) or {}


def listed_rows(files, config="default"):
    """Return, by split, the rows of the files that the card lists for a config."""
    entry = next((entry for entry in front_matter(files).get("configs", ()) if entry["config_name"] == config), {})
    return {
        split["split"]: [
            row for path in split["path"] for row in pq.ParquetFile(io.BytesIO(files[path])).read().to_pylist()
        ]
        for split in entry.get("data_files", ())
    }


def _is_lfs(path, size):
    return size > 0 and (path.endswith(_LFS_SUFFIXES) or size > _MAX_REGULAR_BYTES)


class Repo:
    def __init__(self, private):
        self.private = private
        self.gate = None  # if it is gated, the tokens that may download its files
        self.commits = {}  # the blobs of each commit by their paths, oldest commit first
        self.refs = {}  # the commit of each branch and tag
        self.stored = {}  # the LFS blobs by their SHA-256, whether or not a commit has them
        self.messages = []
        self.commit({".gitattributes": "*.parquet filter=lfs diff=lfs merge=lfs -text\n"}, "initial commit")

    def blobs(self, revision="main"):
        return self.commits.get(self.refs.get(revision, revision), {})

    def files(self, revision="main"):
        return {path: blob.data for path, blob in self.blobs(revision).items()}

    def commit(self, changes, message="Edit on the website"):
        """Add, replace or, for None, delete files on the main branch, as another user would. Return the commit's id."""
        blobs = dict(self.blobs())
        for path, content in changes.items():
            if content is None:
                del blobs[path]
                continue
            if not isinstance(content, Blob):
                content = Blob(data := as_bytes(content), _is_lfs(path, len(data)))
            blobs[path] = self.stored.setdefault(content.sha256, content) if content.is_lfs else content
        self.messages.append(message)
        sha = hashlib.sha1(repr([self.refs, [(path, blob.oid) for path, blob in blobs.items()]]).encode()).hexdigest()
        self.commits[sha], self.refs["main"] = dict(sorted(blobs.items())), sha
        return sha


@dataclass
class Hub:
    url: str = ""
    storage_url: str = ""
    repos: dict = field(default_factory=dict)
    requests: list = field(default_factory=list)
    before: object = None  # called with each request before it has any effect
    after: object = None  # called with each request that has succeeded, before the answer is sent
    files_per_commit: int = 100
    files_per_folder: int = 10_000
    files_per_repo: int = 100_000
    card_bytes: int = 10**6  # Users report a 413 for cards of about this size. No limit is documented.
    page_size: int = 1000
    signature: str = SIGNATURE  # Changing it makes all signed links expire.
    lock: object = field(default_factory=threading.RLock)

    def add(self, name, files=None, private=False):
        """Create a repository with these files, and return it."""
        repo = self.repos[name] = Repo(private)
        if files:
            repo.commit(files)
        return repo

    def commit_after_listing(self, name, changes):
        """Commit to a repository as soon as a reader has listed all of it."""

        def commit(request):
            if request.kind == "tree" and request.query["recursive"] == ["true"]:
                self.after = None
                self.repos[name].commit(changes)

        self.after = commit

    def count(self, *kinds):
        """Return the number of requests of these kinds, or of all."""
        return sum(request.kind in kinds or not kinds for request in self.requests)

    @property
    def bytes_received(self):
        return sum(request.received for request in self.requests)

    @property
    def bytes_sent(self):
        return sum(request.sent for request in self.requests)

    @property
    def environment(self):
        """The variables that direct a new process to this Hub, and to no other host."""
        switches = {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        return {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, **switches}

    def answer(self, request, body):
        """Return the status, the body and the headers of the answer."""
        with self.lock:
            self.requests.append(request)
            if self.before:
                self.before(request)
            if request.kind == "unknown":
                raise Refusal(404, "the mock has no such route")
            status, content, headers = getattr(self, f"_{request.kind}")(request, self._authorized(request), body)
            if self.after:
                self.after(request)
        return status, content if isinstance(content, bytes) else json.dumps(content).encode(), headers

    def _authorized(self, request):
        """Return the request's repository, if its token or signature allows the request."""
        token, repo = request.headers.get("authorization", "").removeprefix("Bearer "), self.repos.get(request.repo)
        if request.kind in ("upload", "download"):
            if token or request.query.get("X-Amz-Signature") != [self.signature]:
                raise Refusal(403, "the storage host takes a signature, and no token")
            return repo
        if token not in ("", TOKEN, READ_TOKEN):
            raise Refusal(401, "Invalid credentials in Authorization header")
        if request.repo and (repo is None or (repo.private and not token)):
            raise Refusal(404 if token else 401, "Repository not found", "RepoNotFound")
        if request.kind == "resolve" and repo.gate is not None and token not in repo.gate:
            raise Refusal(403 if token else 401, "Access to this dataset is restricted", "GatedRepo")
        if request.kind in _WRITES and token != TOKEN:
            raise Refusal(403 if token else 401, "You need a token with write access")
        if repo and repo.refs.get(request.revision, request.revision) not in repo.commits:
            raise Refusal(404, "Invalid rev id", "RevisionNotFound")
        return repo

    def _create(self, request, _, body):
        asked = json.loads(body)
        name = f"{asked['organization']}/{asked['name']}"
        url, exists = f"{self.url}/datasets/{name}", name in self.repos
        if not exists:
            self.add(name, private=asked.get("visibility") == "private" or bool(asked.get("private")))
        return 409 if exists else 200, {"url": url}, {}

    def _validate(self, request, _, body):
        if len(body) > self.card_bytes:
            return 413, b"Payload Too Large", {}
        if front_matter({"README.md": json.loads(body)["content"].encode()}).get("license", "other") not in _LICENSES:
            return 400, {"errors": [{"message": f'"license" must be one of {list(_LICENSES)}'}]}, {}
        return 200, {}, {}

    def _info(self, request, repo, body):
        sha, siblings = repo.refs.get(request.revision, request.revision), repo.blobs(request.revision)
        about = {"id": request.repo, "sha": sha, "private": repo.private}
        return 200, about | {"siblings": [{"rfilename": path} for path in siblings]}, {}

    def _entries(self, blobs):
        folders = {path[: match.start()] for path in blobs for match in re.finditer("/", path)}
        entries = {path: {"type": "directory", "path": path, "oid": "0" * 40} for path in sorted(folders)}
        for path, blob in blobs.items():
            lfs = {"lfs": {"oid": blob.sha256, "size": len(blob.data), "pointerSize": 130}} if blob.is_lfs else {}
            entries[path] = {"type": "file", "path": path, "size": len(blob.data), "oid": blob.oid, **lfs}
        return entries

    def _tree(self, request, repo, body):
        entries, prefix = self._entries(repo.blobs(request.revision)), f"{request.path}/".lstrip("/")
        if request.path and entries.get(request.path, {}).get("type") != "directory":
            raise Refusal(404, f"{request.path} does not exist", "EntryNotFound")
        is_recursive = request.query.get("recursive", [""])[0].lower() in ("true", "1")
        below = [entry for path, entry in entries.items() if path.startswith(prefix)]
        below = [entry for entry in below if is_recursive or "/" not in entry["path"][len(prefix) :]]
        stop = int(request.query.get("cursor", [0])[0]) + self.page_size
        url = f"{self.url}/api/datasets/{request.repo}/tree/{quote(request.revision, safe='')}/{quote(request.path)}"
        link = {"Link": f'<{url}?recursive={is_recursive}&cursor={stop}>; rel="next"'} if stop < len(below) else {}
        return 200, below[stop - self.page_size : stop], link

    def _paths_info(self, request, repo, body):
        entries = self._entries(repo.blobs(request.revision))
        asked = json.loads(body) if body.startswith(b"{") else parse_qs(body.decode())
        return 200, [entries[path] for path in asked["paths"] if path in entries], {}

    def _bucket_info(self, request, repo, body):
        sizes = {"size": sum(map(len, repo.files().values())), "totalFiles": len(repo.files())}
        return 200, {"id": request.repo, "private": repo.private, "createdAt": "2026-01-01T00:00:00Z", **sizes}, {}

    def _bucket_entries(self, repo):
        return [entry | {"xetHash": entry["oid"]} for entry in self._entries(repo.blobs()).values()]

    def _bucket_tree(self, request, repo, body):
        """List what begins with the path, which need not be a folder. Recursive listings are not served."""
        found = [entry for entry in self._bucket_entries(repo) if entry["path"].startswith(request.path)]
        return 200, [entry for entry in found if "/" not in entry["path"][len(request.path) :].lstrip("/")], {}

    def _bucket_paths_info(self, request, repo, body):
        asked = repo.blobs().keys() & json.loads(body)["paths"]
        return 200, [entry for entry in self._bucket_entries(repo) if entry["path"] in asked], {}

    def _bucket_resolve(self, request, repo, body):
        return self._resolve(request, repo, body)

    def _signed(self, request, sha256):
        return f"{self.storage_url}/storage/{request.repo}/{sha256}?X-Amz-Signature={self.signature}"

    def _resolve(self, request, repo, body):
        headers = {"X-Repo-Commit": repo.refs.get(request.revision, request.revision)}
        if not (blob := repo.blobs(request.revision).get(request.path)):
            raise Refusal(404, "Entry not found", "EntryNotFound", headers)
        if not blob.is_lfs:
            return self._content(request, blob, headers)
        linked = {"X-Linked-Etag": f'"{blob.sha256}"', "X-Linked-Size": len(blob.data)}
        return 302, b"", headers | linked | {"Location": self._signed(request, blob.sha256)}

    def _download(self, request, repo, body):
        if request.path not in repo.stored:
            raise Refusal(404, "no such object")
        return self._content(request, repo.stored[request.path], {})

    def _content(self, request, blob, headers):
        headers, size = headers | {"ETag": f'"{blob.oid}"', "Accept-Ranges": "bytes"}, len(blob.data)
        if not (span := re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers.get("range", ""))):
            return 200, blob.data, headers
        start = int(span[1]) if span[1] else max(0, size - int(span[2]))
        stop = min(size, int(span[2]) + 1) if span[1] and span[2] else size
        if start >= stop:
            raise Refusal(416, "Range not satisfiable", headers={"Content-Range": f"bytes */{size}"})
        return 206, blob.data[start:stop], headers | {"Content-Range": f"bytes {start}-{stop - 1}/{size}"}

    def _preupload(self, request, repo, body):
        asked, blobs, files = json.loads(body), repo.blobs(request.revision), []
        ignored = asked.get("gitIgnore", repo.files().get(".gitignore", b"").decode()).split()
        for file in asked["files"]:
            path, old = file["path"], blobs.get(file["path"])
            files.append(
                {
                    "path": path,
                    "uploadMode": "lfs" if _is_lfs(path, file["size"]) else "regular",
                    "shouldIgnore": any(path.endswith(pattern.lstrip("*")) for pattern in ignored),
                    "oid": old and (old.sha256 if old.is_lfs else old.oid),
                }
            )
        return 200, {"files": files}, {}

    def _batch(self, request, repo, body):
        objects = json.loads(body)["objects"]
        for wanted in (wanted for wanted in objects if wanted["oid"] not in repo.stored):
            wanted["actions"] = {"upload": {"href": self._signed(request, wanted["oid"])}}
        return 200, {"transfer": "basic", "objects": objects}, {}

    def _upload(self, request, repo, body):
        if (blob := Blob(body, True)).sha256 != request.path:
            raise Refusal(400, "the content does not have this SHA-256")
        repo.stored[request.path] = blob
        return 200, b"", {}

    def _commit(self, request, repo, body):
        header, *operations = map(json.loads, body.splitlines())
        if header["value"].get("parentCommit", repo.refs["main"]) != repo.refs["main"]:
            raise Refusal(412, "A commit has happened since. Please refresh and try again.")
        if len(operations) > self.files_per_commit:
            raise Refusal(413, f"a commit can have {self.files_per_commit} files")
        changes = {operation["value"]["path"]: self._changed_blob(repo, **operation) for operation in operations}
        paths = [path for path, blob in (repo.blobs() | changes).items() if blob]
        in_folders = Counter(path.rpartition("/")[0] for path in paths)
        if len(paths) > self.files_per_repo or max(in_folders.values(), default=0) > self.files_per_folder:
            raise Refusal(400, "the repository or one of its folders would have too many files")
        sha = repo.commit(changes, header["value"]["summary"])
        return 200, {"commitOid": sha, "commitUrl": f"{self.url}/datasets/{request.repo}/commit/{sha}"}, {}

    def _changed_blob(self, repo, key, value):
        if key == "file":
            return Blob(base64.b64decode(value["content"]), False)
        if key == "lfsFile" and value["oid"] in repo.stored:
            return repo.stored[value["oid"]]
        if key == "deletedFile" and value["path"] in repo.blobs():
            return None
        raise Refusal(400, f"{key} {value['path']}: the file does not exist, or the mock lacks the operation")

    def _squash(self, request, repo, body):
        repo.commit({}, json.loads(body)["message"])
        repo.commits = {sha: blobs for sha, blobs in repo.commits.items() if sha in repo.refs.values()}
        repo.stored = {blob.sha256: blob for blobs in repo.commits.values() for blob in blobs.values() if blob.is_lfs}
        return 200, {}, {}


class _Handler(servers.WebHandler):
    def _request(self):
        url, headers = urlsplit(self.path), {name.lower(): value for name, value in self.headers.items()}
        for kind, pattern in _ROUTES.items():
            if match := re.fullmatch(pattern, f"{self.command} {url.path}"):
                named = {name: unquote(value) for name, value in match.groupdict().items() if value}
                return Request(kind, self.command, headers, parse_qs(url.query), **named)
        return Request("unknown", self.command, headers, {}, path=url.path)

    def answer(self):
        request, body = self._request(), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request.received = len(body)
        try:
            status, content, headers = self.server.root.answer(request, body)
        except Refusal as refusal:
            status, content, headers = refusal.status, refusal.body, refusal.headers
        except Drop:
            self.close_connection = True
            return
        request.status, request.sent = status, 0 if self.command == "HEAD" else len(content)
        self.reply(status, content, headers)

    def do_PUT(self):
        self.answer()


@contextmanager
def running(cache):
    """Yield a `Hub`, to which this process and its new children are directed. Downloads go to the folder `cache`.

    The libraries read their variables when they are imported, so their settings are patched too. `datasets` is
    directed only if it has been imported, as by the `hf` fixture. Otherwise do not use it in the block.
    """
    from huggingface_hub import constants, hf_api

    hub = Hub()
    with (
        servers.web(hub, handler=_Handler) as api,
        servers.web(hub, handler=_Handler) as storage,
        pytest.MonkeyPatch.context() as patch,
    ):
        hub.url, hub.storage_url = api.url, storage.url.replace("127.0.0.1", "localhost")
        for name, value in hub.environment.items():
            patch.setenv(name, value)
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(hf_api.api, "endpoint", hub.url)  # Functions such as `upload_folder` are methods of this.
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache / "hub"))
        patch.setattr(constants, "HF_TOKEN_PATH", str(cache / "token"))
        if config := sys.modules.get("datasets.config"):
            patch.setattr(config, "HF_ENDPOINT", hub.url)
            patch.setattr(config, "HF_HUB_OFFLINE", False)
            patch.setattr(config, "HF_DATASETS_CACHE", cache / "datasets")
            patch.setattr(config, "USE_PARQUET_EXPORT", False)  # These two would contact other hosts.
            patch.setattr(config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        yield hub
