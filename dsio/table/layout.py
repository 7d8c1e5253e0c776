"""Defines the names of a dataset's files. dsio deletes only files whose names it could have chosen itself."""

import re

from dsio.formats import SHARD_FORMATS, shard_format
from dsio.storage.backends.local import finished_name

STATE = ".dsio"
MARKER = f"{STATE}/format.json"
NEWEST = f"{STATE}/newest.json"
COMMITS = f"{STATE}/commits"
MANIFESTS = f"{STATE}/manifests"
INPUTS = f"{STATE}/inputs"
INPUT_LISTS = f"{STATE}/lists"
SUPERSEDED = f"{STATE}/superseded"
REPLACED = f"{STATE}/replaced"
LINKS = f"{STATE}/links"
REJECTED = f"{STATE}/rejected"
DEDUPE = f"{STATE}/dedupe"
COLUMNS = f"{STATE}/columns"
TAGS = f"{STATE}/tags"
KEPT = f"{STATE}/kept"
ASIDE = f"{STATE}/aside"
RUNS = f"{STATE}/runs"
STATUS = f"{STATE}/status"
REMOVALS = f"{STATE}/removals"

HUB_RECORD = "dsio-hub-export.json"  # marks what a push or an export for the Hub wrote, which is no dataset
FORMAT_1 = "format 1"  # the run id that `run_of` gives for every file of format 1

# A run's id is 8 digits for its job and 6 of its own. Each attempt at a task adds 6 more.
_RUN = r"(?P<run>[0-9a-f]{14})"
_SHARD = re.compile(
    rf"(?:[\w.]+/)?data-(?P<number>\d{{6,}})-(?P<part>\d{{4,}})-(?:{_RUN}[0-9a-f]{{6}}|[0-9a-f]{{16}})"
    r"\.(?P<format>\w+)"
)
_OF_A_RUN = re.compile(
    rf"\.dsio/(?:(?:links|rejected|dedupe|columns|lists)/{_RUN}[0-9a-f]{{6}}-[\d-]+\.(?:jsonl?|json\.zst|sorted|columns)"
    r"|runs/(?P<own>[0-9a-f]{14})/.+)"
)
_OF_FORMAT_1 = re.compile(r"\.dsio/(?:receipts|inputs)/[0-9a-f]{8}-[0-9a-f-]+(?:\.\d+)?\.json")
_OF_A_VERSION = re.compile(r"\.dsio/(?:manifests|inputs|superseded)/v(\d{8,})-[0-9a-f]{8}-\d+\.json")
_MEDIA = re.compile(r"(?:^|/)media/([0-9a-f]{32})\.[0-9a-z]{1,8}$")
_REPLACED_LIST = re.compile(r"\.dsio/replaced/(\d{8,})\.json")
_STATUS = re.compile(r"\.dsio/status/([0-9a-f]{8})[0-9a-f]{6}\.json")
_HF_CACHE = re.compile(r"(?:\w[\w.]*/)?cache-[^/]+\.arrow")
_MOVED = ".moved"  # This suffix keeps globs such as **/*.parquet from matching a moved shard.


def shard_folder(split: str, format: str, is_dict: bool) -> str:
    """Return the folder of a split's shards, with a trailing slash, or "" for the dataset's root.

    Hugging Face's `load_dataset` refuses a state.json in the root, so a format that it loads always has split folders.
    """
    return f"{split}/" if is_dict or shard_format(format).dataset_card else ""


def shard_name(folder: str, number: int, part: int, attempt: str, format: str) -> str:
    """Return a shard's file name. `number` and `part` only order the names, and `attempt` makes them unique."""
    return f"{folder}data-{number:06d}-{part:04d}-{attempt}.{format}"


def column_file_name(number: int, attempt: str) -> str:
    """Return a column file's name. The file is an Arrow stream, but a glob for `*.arrow` must not match it."""
    return f"{COLUMNS}/{attempt}-{number}.columns"


def input_list_name(attempt: str, number: int) -> str:
    return f"{INPUT_LISTS}/{attempt}-{number}.json.zst"


def _match_shard(name: str) -> re.Match[str] | None:
    match = _SHARD.fullmatch(name)
    return match if match and match["format"] in SHARD_FORMATS else None


def is_shard(name: str) -> bool:
    """Return whether this path matches dsio's shard names, in format 1 or 2."""
    return _match_shard(name) is not None


def shard_number(name: str) -> int:
    """Parse the first number in a shard's name, `data-NUMBER-PART-…`. Return 0 for any other file."""
    match = _match_shard(name)
    return int(match["number"]) if match else 0


def shard_part(name: str) -> int:
    """Parse the second number in a shard's name, `data-NUMBER-PART-…`. Return 0 for any other file."""
    match = _match_shard(name)
    return int(match["part"]) if match else 0


def with_attempt(shard: str, attempt: str) -> str:
    """Replace the attempt id in a shard's name. The new name sorts in the same place as the old one."""
    return f"{shard.rpartition('-')[0]}-{attempt}.{shard.rpartition('.')[2]}"


def job_of_shard(name: str) -> str:
    """Return the first 8 digits of the id of the job that wrote a shard."""
    return name.rpartition("-")[2][:8]


def run_of(name: str) -> str | None:
    """Return the id of the run that wrote a file, even a half-written one, or None if no run owns the file."""
    name = finished_name(name)
    if match := _match_shard(name):
        return match["run"] or FORMAT_1
    if match := _OF_A_RUN.fullmatch(name):
        return match["run"] or match["own"]
    return FORMAT_1 if _OF_FORMAT_1.fullmatch(name) else None


def status_name(job: str, own: str) -> str:
    """Name a run's status file from its job's digest and 6 hexadecimal digits of its own."""
    return f"{STATUS}/{job[:8]}{own}.json"


def job_of_status(name: str) -> str | None:
    """Return the job's 8 digits in the name of a status file, even a half-written one, or None for another file."""
    match = _STATUS.fullmatch(finished_name(name))
    return match[1] if match else None


def commit_name(number: int) -> str:
    """Return the name of the file whose creation commits this version."""
    return f"{COMMITS}/{number:08d}.json"


def record_name(folder: str, number: int, version_id: str, count: int) -> str:
    """Name a metadata file of the uncommitted version `number`. `count` distinguishes that version's files."""
    return f"{folder}/v{number:08d}-{version_id[:8]}-{count}.json"


def version_of(name: str) -> int | None:
    """Parse the version number in a name from `record_name`. Return None for any other file."""
    match = _OF_A_VERSION.fullmatch(name)
    return int(match[1]) if match else None


def replaced_list_name(number: int) -> str:
    """Name the file that lists the files which version `number` replaced."""
    return f"{REPLACED}/{number:08d}.json"


def replaced_by(name: str) -> int | None:
    """Parse the version number in a name from `replaced_list_name`. Return None for any other file."""
    match = _REPLACED_LIST.fullmatch(name)
    return int(match[1]) if match else None


def is_stored_file(name: str) -> bool:
    """Return whether this path matches dsio's names for copied media, or for the files of a run or a version."""
    return ".." not in name.split("/") and bool(run_of(name) or version_of(name) or is_media(name))


def is_hf_cache(name: str) -> bool:
    """Return whether this path matches `cache-*.arrow`, which Hugging Face's `map` writes beside the shards."""
    return _HF_CACHE.fullmatch(name) is not None


def moved_name(folder: str, name: str) -> str:
    """Return a file's path after a move to `KEPT` (for older versions) or `ASIDE` (pending deletion)."""
    return f"{folder}/{name}{_MOVED}"


def original_name(folder: str, moved: str) -> str | None:
    """Reverse `moved_name`. Return None for a file that dsio did not move there."""
    name = moved.removeprefix(f"{folder}/").removesuffix(_MOVED)
    return name if moved == moved_name(folder, name) and (is_shard(name) or is_media(name)) else None


def places(shard: str) -> list[str]:
    """Return the paths at which to look for a shard, in order: its own, then those to which cleanup moves it."""
    return [shard, moved_name(KEPT, shard), moved_name(ASIDE, shard)]


def media_name(checksum: str, extension: str) -> str:
    return f"media/{checksum}.{extension if re.fullmatch('[0-9a-z]{1,8}', extension) else 'bin'}"


def media_checksum(path: str) -> str | None:
    """Return the checksum in the name of a copied media file of any dataset, or None for another path."""
    match = _MEDIA.search(path)
    return match[1] if match else None


def is_media(name: str) -> bool:
    """Return whether this is the name of a copied media file of this dataset."""
    return _MEDIA.match(name) is not None


def is_unfinished(name: str) -> bool:
    """Return whether this is the temporary name of a local file that was still being written."""
    return finished_name(name) != name
