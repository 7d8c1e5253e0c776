"""The formats of shards. Each one's writer and reader lie in one file."""

from dsio.formats.arrow import ARROW
from dsio.formats.interface import Format
from dsio.formats.parquet import PARQUET

FORMATS: dict[str, Format] = {"arrow": ARROW, "parquet": PARQUET}
