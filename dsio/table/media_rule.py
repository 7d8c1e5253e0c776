"""The media rule: whether a row keeps a file's path, gets its bytes, or points at a copy. docs/media.md states it."""

from dataclasses import dataclass
from enum import Enum

from dsio.storage import urls
from dsio.table import layout

_MANY_TIMES = 8


class Action(Enum):
    """What becomes of a media value that is only a path."""

    KEEP = 1
    EMBED = 2
    COPY = 3


@dataclass(frozen=True)
class MediaRule:
    """Planning asks it what units will weigh, and the step that places media what to do."""

    mode: str
    output: str | None  # a stream has none

    @property
    def _output_is_local(self) -> bool:
        return self.output is not None and urls.is_local(self.output)

    def action(
        self,
        url: str,
        *,
        in_archive: bool,
        is_video: bool = False,
        is_shared: bool = False,
        is_copy: bool = False,
        has_segments: bool = False,
    ) -> Action:
        """`is_shared` is what `copies_column` said. `is_copy` is set for a file under some dataset's media/."""
        if self.output is None:
            return Action.EMBED if in_archive else Action.KEEP
        if self.mode == "embed":
            return Action.EMBED
        if self.mode == "copy" or (has_segments and in_archive):
            return Action.COPY
        # A copy in another dataset may be deleted with it, and one in this dataset with the version that it replaces.
        if self.mode == "reference":
            if is_copy and urls.is_within(url, self.output):
                return Action.COPY
            return Action.EMBED if in_archive else Action.KEEP
        if self._output_is_local and urls.is_local(url) and not in_archive and not is_copy:
            return Action.KEEP
        if is_copy or is_shared or has_segments or (is_video and not in_archive):
            return Action.COPY
        return Action.EMBED

    def copies_column(self, values: int, distinct_files: int) -> bool:
        """Judged from a column's first rows: embedding would store the same files many times."""
        return self.mode == "copy" or (self.mode == "auto" and values >= _MANY_TIMES * distinct_files)

    @property
    def copies_bytes(self) -> bool:
        """Whether a value that comes with its bytes goes to media/."""
        return self.mode == "copy" and self.output is not None

    def prefers_path(self, path: str) -> bool:
        """For a value that comes with bytes, and with the path of a local file that holds the same."""
        keeps_paths = self.mode == "reference" or (self.mode == "auto" and self._output_is_local)
        return keeps_paths and not layout.media_checksum(path)
