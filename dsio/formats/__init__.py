"""Registers the file formats in which a dataset's shards can be stored.

A format is imported at its first use, so that the command line can list the names without loading pyarrow.
"""

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dsio.formats.interface import ShardFormat

DEFAULT_FORMAT = "arrow"
# Each name is a value of `--format`, and the file extension of that format's shards.
SHARD_FORMATS = {
    "arrow": "dsio.formats.arrow:ARROW",
    "parquet": "dsio.formats.parquet:PARQUET",
}


def shard_format(name: str) -> "ShardFormat":
    found: ShardFormat = pkgutil.resolve_name(SHARD_FORMATS[name])
    return found


def format_of(shard: str) -> str:
    """Return a shard's format from its extension. An unknown one means Arrow, as Hugging Face allows any name."""
    extension = shard.rpartition(".")[2]
    return extension if extension in SHARD_FORMATS else "arrow"
