"""What a media file costs a unit."""

from dsio.options import Options
from dsio.sources.files import SourceFile

PATH_BYTES = 100


def is_stored(file: SourceFile, options: Options, local_output: bool) -> bool:
    """Whether the dataset gets its content, and not only its path."""
    if file.archive or options.media in ("embed", "copy"):
        return True
    return options.media == "auto" and not (local_output and file.url.startswith("/"))


def is_read(file: SourceFile, options: Options, local_output: bool) -> bool:
    return bool(options.map or options.check_media) or is_stored(file, options, local_output)
