"""Defines `PushRequest`, which holds the user's choices for a push."""

import re
from dataclasses import dataclass

from dsio.errors import OptionError
from dsio.ops.export.hub.planning import DEFAULT_FOLDER
from dsio.ops.export.hub.record import CARD, RECORD


@dataclass(frozen=True)
class PushRequest:
    """Contains the user's choices for a push."""

    config: str
    is_public: bool
    squashes_history: bool
    repeats_media: bool
    published_as_is: tuple[str, ...]
    keeps_other_splits: bool  # whether the splits that are not pushed stay in the config

    def __post_init__(self) -> None:
        is_name = isinstance(self.config, str) and re.fullmatch(r"[A-Za-z0-9][\w.-]*", self.config, re.ASCII)
        if not is_name or self.config in (DEFAULT_FOLDER, CARD, RECORD):
            raise OptionError(
                f"--config takes a name of letters, digits, dots, dashes and underscores other than {DEFAULT_FOLDER}, "
                f"not {self.config!r}"
            )
