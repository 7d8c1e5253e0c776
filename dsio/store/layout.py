"""The names of a dataset's files. dsio deletes only names that it would have given."""

import re

from dsio.storage.local import finished_name

STATE = ".dsio"
MARKER = f"{STATE}/format.json"
COMMITS = f"{STATE}/commits"
RECEIPTS = f"{STATE}/receipts"

_SHARD = re.compile(r"(?:[\w.]+/)?data-\d{6,}-\d{4,}-(?P<job>[0-9a-f]{8})[0-9a-f]{8}\.(?:arrow|parquet)")
_RECORD = re.compile(r"\.dsio/(?:receipts|inputs)/(?P<job>[0-9a-f]{8})-[0-9a-f-]+(?:\.\d+)?\.json")
_MEDIA = re.compile(r"(?:^|/)media/([0-9a-f]{32})\.[0-9a-z]{1,8}$")


def shard_folder(split: str, format: str, is_dict: bool) -> str:
    """Hugging Face's `load_dataset` refuses a root state.json, so Parquet always lies in split folders."""
    return f"{split}/" if is_dict or format == "parquet" else ""


def shard_name(folder: str, unit: int, part: int, job: str, attempt: str, format: str) -> str:
    return f"{folder}data-{unit:06d}-{part:04d}-{job[:8]}{attempt}.{format}"


def receipt_stem(job: str, unit: str, typing: str) -> str:
    return f"{RECEIPTS}/{job[:8]}-{unit}-{typing}"


def receipt_name(stem: str, generation: int) -> str:
    return f"{stem}.{generation}.json"


def split_receipt_name(name: str) -> tuple[str, int] | None:
    match = re.fullmatch(rf"({re.escape(RECEIPTS)}/[0-9a-f-]+)\.(\d+)\.json", name)
    return (match[1], int(match[2])) if match else None


def inputs_name(job: str, unique: str) -> str:
    return f"{STATE}/inputs/{job[:8]}-{unique}.json"


def commit_name(number: int) -> str:
    return f"{COMMITS}/{number:08d}.json"


def media_name(checksum: str, extension: str) -> str:
    return f"media/{checksum}.{extension if re.fullmatch('[0-9a-z]{1,8}', extension) else 'bin'}"


def media_checksum(path: str) -> str | None:
    """The checksum that the name of a copied media file holds."""
    match = _MEDIA.search(path)
    return match[1] if match else None


def job_of(name: str) -> str | None:
    """The start of the id of the job that wrote this shard or record, finished or not."""
    name = finished_name(name)
    match = _SHARD.fullmatch(name) or _RECORD.fullmatch(name)
    return match["job"] if match else None


def is_media(name: str) -> bool:
    return _MEDIA.match(name) is not None


def is_unfinished(name: str) -> bool:
    return finished_name(name) != name
