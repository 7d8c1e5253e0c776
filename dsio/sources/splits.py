"""Detects splits from the names of files and folders."""

import re
from collections.abc import Iterable

from dsio.options.read import DEFAULT_SPLIT as DEFAULT_SPLIT

_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}

_CONTAINER = re.compile(
    r"(images?|imgs?|jpe?gimages|pictures|photos|audios?|clips|wavs?|videos?|frames|media|files|data|raw)"
    r"|(part|chunk|shard|batch|bucket)[-_ ]?\d+",
    re.IGNORECASE,
)


def is_container(folder: str) -> bool:
    """Return whether a folder has a generic name, such as `images` or `part1`, which is neither a split nor a class."""
    return bool(_CONTAINER.fullmatch(folder))


def words_in(name: str) -> list[str]:
    """Return the words of a name in lower case, without numbers: `gt` and `fine` for `gtFine_2`."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def top_folder(name: str) -> str:
    """Return the first folder of a relative path, or "" if it has none."""
    return name.lstrip("/").rpartition("/")[0].partition("/")[0]


def split_of_folder(name: str) -> str | None:
    """Return the split that a folder called `name` stands for, such as `validation` for `dev`, or None."""
    return _WORDS.get(name.lower())


def split_of_path(name: str) -> str | None:
    """Detect a path's split from a folder such as `dev/`, or else from a word as in `a_train.csv`. None if neither."""
    parts = name.lower().split("/")
    for folder in parts[:-1]:
        if folder in _WORDS:
            return _WORDS[folder]
    for part in reversed(parts):
        found = {_WORDS[word] for word in re.findall("[a-z]+", part) if word in _WORDS}
        if len(found) == 1:
            return found.pop()
    return None


def in_usual_order(splits: Iterable[str]) -> list[str]:
    """Return the distinct `splits` in the order train, validation, test, and then by name."""
    rank = {"train": 0, "validation": 1, "test": 2}
    return sorted(set(splits), key=lambda split: (rank.get(split, 3), split))
